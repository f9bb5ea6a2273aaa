# Scores the demo's model beside its base. On a cluster, write `name: experiment:ID`.
name: support-evaluate
entrypoint: python3 -m determined.launch.torch_distributed python3 -m determined_llm.worker
resources: {slots_per_trial: 1}
searcher: {name: single, metric: perplexity}
hyperparameters:
  task: evaluate
  model: {name: runs/support-sft}
  input: experiments/support/validation.jsonl
  generation: {max_new_tokens: 48}
  evaluation: {metrics: [exact_match, token_f1, rouge], against: base}

# The rest matters only on a cluster. See docs/cluster.md.
environment:
  image: pytorch/pytorch:2.13.0-cuda13.0-cudnn9-runtime
  environment_variables: [PIP_BREAK_SYSTEM_PACKAGES=1]
log_policies:
  - {name: refused, pattern: "detllm: error:", action: cancel_retries}

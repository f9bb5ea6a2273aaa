# The same for a model that one device cannot hold: it is split over the slots.
name: support-infer-split
entrypoint: python3 -m determined.launch.torch_distributed python3 -m determined_llm.worker
resources: {slots_per_trial: 2}
searcher: {name: single, metric: none}
hyperparameters:
  task: infer
  model: {name: runs/support-sft}
  engine: {name: deepspeed}
  input: experiments/support/validation.jsonl
  generation: {max_new_tokens: 48}

# The rest matters only on a cluster. See docs/cluster.md.
environment:
  image: pytorch/pytorch:2.13.0-cuda13.0-cudnn9-runtime
  environment_variables: [PIP_BREAK_SYSTEM_PACKAGES=1]
log_policies:
  - {name: refused, pattern: "detllm: error:", action: cancel_retries}

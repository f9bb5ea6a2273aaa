# Drops copies, junk and the validation set's prompts from the demo's rows. It needs no model.
name: support-curate
entrypoint: python3 -m determined.launch.torch_distributed python3 -m determined_llm.worker
resources: {slots_per_trial: 1}
searcher: {name: single, metric: none}
hyperparameters:
  task: curate
  input: experiments/support/train.jsonl
  curate: {exclude: ["experiments/support/validation.jsonl"]}

# The rest matters only on a cluster. See docs/cluster.md.
environment:
  image: pytorch/pytorch:2.13.0-cuda13.0-cudnn9-runtime
  environment_variables: [PIP_BREAK_SYSTEM_PACKAGES=1]
log_policies:
  - {name: refused, pattern: "detllm: error:", action: cancel_retries}

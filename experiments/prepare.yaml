# Tokenizes data ahead of training. The log's last line names a folder to use as data.train.
name: support-prepare
entrypoint: python3 -m determined_llm.worker
resources: {slots_per_trial: 0}
searcher: {name: single, metric: none}
hyperparameters:
  task: prepare
  prepare_for: sft
  model:
    name: HuggingFaceTB/SmolLM2-135M-Instruct
  data:
    train: experiments/support/train.jsonl
    validation: experiments/support/validation.jsonl
    max_length: 512

# The rest matters only on a cluster. See docs/cluster.md.
environment:
  image: pytorch/pytorch:2.13.0-cuda13.0-cudnn9-runtime
  environment_variables: [PIP_BREAK_SYSTEM_PACKAGES=1]
log_policies:
  - {name: refused, pattern: "detllm: error:", action: cancel_retries}

# Trains every pairing of 2 ranks and 3 learning rates to the end.
name: support-grid
entrypoint: python3 -m determined.launch.torch_distributed python3 -m determined_llm.worker
resources: {slots_per_trial: 1}
searcher: {name: grid, metric: eval_loss}
hyperparameters:
  task: sft
  global_batch_size: 8
  model:
    name: HuggingFaceTB/SmolLM2-135M-Instruct
  data:
    train: experiments/support/train.jsonl
    validation: experiments/support/validation.jsonl
    max_length: 512
  lora:
    r: {type: categorical, vals: [4, 16]}
  training:
    learning_rate: {type: log, base: 10, minval: -4, maxval: -3, count: 3}
    num_train_epochs: 1

# The rest matters only on a cluster. See docs/cluster.md.
environment:
  image: pytorch/pytorch:2.13.0-cuda13.0-cudnn9-runtime
  environment_variables: [PIP_BREAK_SYSTEM_PACKAGES=1]
log_policies:
  - {name: refused, pattern: "detllm: error:", action: cancel_retries}

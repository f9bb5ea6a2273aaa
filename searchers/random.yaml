# Trains 6 random settings to the end.
name: support-random
entrypoint: python3 -m determined.launch.torch_distributed python3 -m determined_llm.worker
resources: {slots_per_trial: 1}
searcher: {name: random, metric: eval_loss, max_trials: 6}
hyperparameters:
  task: sft
  global_batch_size: {type: int, minval: 4, maxval: 16}
  model:
    name: HuggingFaceTB/SmolLM2-135M-Instruct
  data:
    train: experiments/support/train.jsonl
    validation: experiments/support/validation.jsonl
    max_length: 512
  lora:
    r: 16
    lora_dropout: {type: double, minval: 0, maxval: 0.2}
  training:
    learning_rate: {type: log, base: 10, minval: -4, maxval: -2.5}  # The bounds are exponents.
    num_train_epochs: 1

# The rest matters only on a cluster. See docs/cluster.md.
environment:
  image: pytorch/pytorch:2.13.0-cuda13.0-cudnn9-runtime
  environment_variables: [PIP_BREAK_SYSTEM_PACKAGES=1]
log_policies:
  - {name: refused, pattern: "detllm: error:", action: cancel_retries}

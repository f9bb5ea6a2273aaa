# Tries 16 settings, and stops the weaker trials early.
name: support-asha
entrypoint: python3 -m determined.launch.torch_distributed python3 -m determined_llm.worker
resources: {slots_per_trial: 1}
searcher:
  name: adaptive_asha
  metric: eval_loss
  max_trials: 16
  time_metric: batches
  max_time: 32  # The same as training.max_steps.
  mode: aggressive
  max_concurrent_trials: 4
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
    r: {type: categorical, vals: [4, 16, 64]}
  training:
    learning_rate: {type: log, base: 10, minval: -4.5, maxval: -2}  # The bounds are exponents.
    max_steps: 32

# The rest matters only on a cluster. See docs/cluster.md.
environment:
  image: pytorch/pytorch:2.13.0-cuda13.0-cudnn9-runtime
  environment_variables: [PIP_BREAK_SYSTEM_PACKAGES=1]
log_policies:
  - {name: refused, pattern: "detllm: error:", action: cancel_retries}

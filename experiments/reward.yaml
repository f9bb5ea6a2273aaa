# A reward model that tells a right ticket from one with a mistake.
name: support-reward
entrypoint: python3 -m determined.launch.torch_distributed python3 -m determined_llm.worker
resources: {slots_per_trial: 1}
searcher: {name: single, metric: eval_accuracy, smaller_is_better: false}
hyperparameters:
  task: reward
  global_batch_size: 8
  model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
  lora: {r: 16, lora_alpha: 32}
  data:
    train: experiments/support/pairs_train.jsonl
    validation: experiments/support/pairs_validation.jsonl
  reward: {center_rewards_coefficient: 0.01}
  training: {learning_rate: 1e-3, num_train_epochs: 1, warmup_steps: 0.1, eval_steps: 10}

# The rest matters only on a cluster. See docs/cluster.md.
environment:
  image: pytorch/pytorch:2.13.0-cuda13.0-cudnn9-runtime
  environment_variables: [PIP_BREAK_SYSTEM_PACKAGES=1]
log_policies:
  - {name: refused, pattern: "detllm: error:", action: cancel_retries}

# Preference tuning on Anthropic's helpfulness pairs from the Hub.
name: hh-dpo
entrypoint: python3 -m determined.launch.torch_distributed python3 -m determined_llm.worker
resources: {slots_per_trial: 1}
searcher: {name: single, metric: eval_loss}
hyperparameters:
  task: dpo
  global_batch_size: 16
  model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
  lora: {r: 16, lora_alpha: 32}
  dpo: {beta: 0.1, loss_type: sigmoid}
  data:
    train: {path: Anthropic/hh-rlhf, files: helpful-base/train.jsonl.gz, fraction: 0.1}
    max_length: 1024
  training: {learning_rate: 1e-4, num_train_epochs: 1, warmup_steps: 0.1}

# The rest matters only on a cluster. See docs/cluster.md.
environment:
  image: pytorch/pytorch:2.13.0-cuda13.0-cudnn9-runtime
  environment_variables: [PIP_BREAK_SYSTEM_PACKAGES=1]
log_policies:
  - {name: refused, pattern: "detllm: error:", action: cancel_retries}

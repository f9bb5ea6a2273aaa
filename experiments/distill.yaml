# A small model learns the distribution of a larger one of its family, on instructions from the Hub.
name: dolly-distill
entrypoint: python3 -m determined.launch.torch_distributed python3 -m determined_llm.worker
resources: {slots_per_trial: 1}
searcher: {name: single, metric: eval_divergence}
hyperparameters:
  task: distill
  global_batch_size: 8
  model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
  lora: {r: 16, lora_alpha: 32}
  teacher: {name: HuggingFaceTB/SmolLM2-360M-Instruct}
  distill: {temperature: 1, alpha: 1}
  data: {train: databricks/databricks-dolly-15k, max_length: 512, overlong: drop}
  training: {learning_rate: 3e-4, num_train_epochs: 1, warmup_steps: 0.1}

# The rest matters only on a cluster. See docs/cluster.md.
environment:
  image: pytorch/pytorch:2.13.0-cuda13.0-cudnn9-runtime
  environment_variables: [PIP_BREAK_SYSTEM_PACKAGES=1]
log_policies:
  - {name: refused, pattern: "detllm: error:", action: cancel_retries}

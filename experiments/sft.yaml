# Plain LoRA tuning on rows with replies. Some of the rows are held out for validation.
name: sums-sft
entrypoint: python3 -m determined.launch.torch_distributed python3 -m determined_llm.worker
resources: {slots_per_trial: 1}
searcher: {name: single, metric: eval_loss}
hyperparameters:
  task: sft
  global_batch_size: 8
  model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
  lora: {r: 16, lora_alpha: 32}
  data: {train: experiments/sums/train.jsonl, max_length: 128}
  training: {learning_rate: 5e-4, num_train_epochs: 1}

# The rest matters only on a cluster. See docs/cluster.md.
environment:
  image: pytorch/pytorch:2.13.0-cuda13.0-cudnn9-runtime
  environment_variables: [PIP_BREAK_SYSTEM_PACKAGES=1]
log_policies:
  - {name: refused, pattern: "detllm: error:", action: cancel_retries}

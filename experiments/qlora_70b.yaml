# A 70B model in 4 bits, sharded over 8 cards of 24 GB or more.
name: qlora-70b
entrypoint: python3 -m determined.launch.torch_distributed python3 -m determined_llm.worker
resources: {slots_per_trial: 8}
searcher: {name: single, metric: eval_loss}
hyperparameters:
  task: sft
  global_batch_size: 64
  model: {name: meta-llama/Llama-3.3-70B-Instruct, quantization: nf4}
  lora: {r: 16, lora_alpha: 32}
  data:
    train: {path: HuggingFaceH4/ultrachat_200k, split: train_sft}
    max_length: 2048
    overlong: drop
  training: {fsdp: true, activation_checkpointing: true, learning_rate: 1e-4, max_steps: 1000}
  save_minutes: 30

# The rest matters only on a cluster. See docs/cluster.md.
environment:
  image: pytorch/pytorch:2.13.0-cuda13.0-cudnn9-runtime
  environment_variables: [PIP_BREAK_SYSTEM_PACKAGES=1]
log_policies:
  - {name: refused, pattern: "detllm: error:", action: cancel_retries}

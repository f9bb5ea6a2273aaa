# Continues pretraining in Thai, with LoRA and embeddings for the new tokens.
# Run tokenizer_thai.yaml first. On a cluster, set model.tokenizer to the folder that it names.
name: smollm2-thai
entrypoint: python3 -m determined.launch.torch_distributed python3 -m determined_llm.worker
resources: {slots_per_trial: 1}
searcher: {name: single, metric: eval_loss}
hyperparameters:
  task: pretrain
  global_batch_size: 32
  model: {name: HuggingFaceTB/SmolLM2-135M, tokenizer: runs/tokenizer-thai}
  lora: {r: 64, lora_alpha: 128}
  data:
    train: {path: wikimedia/wikipedia, subset: 20231101.th}
    max_length: 1024
  training: {learning_rate: 5e-4, num_train_epochs: 1, warmup_steps: 0.03}

# The rest matters only on a cluster. See docs/cluster.md.
environment:
  image: pytorch/pytorch:2.13.0-cuda13.0-cudnn9-runtime
  environment_variables: [PIP_BREAK_SYSTEM_PACKAGES=1]
log_policies:
  - {name: refused, pattern: "detllm: error:", action: cancel_retries}

# A Llama of about 1B parameters from scratch, half on English and half on Thai.
# Run tokenizer_bilingual.yaml first. On a cluster, set model.tokenizer to the folder that it names.
name: llama-1b-bilingual
entrypoint: python3 -m determined.launch.torch_distributed python3 -m determined_llm.worker
resources: {slots_per_trial: 8}
searcher: {name: single, metric: eval_loss}
hyperparameters:
  task: pretrain
  global_batch_size: 512
  model:
    architecture: llama
    tokenizer: runs/tokenizer-bilingual
    config:
      hidden_size: 2048
      intermediate_size: 5632
      num_hidden_layers: 20
      num_attention_heads: 32
      num_key_value_heads: 4
      max_position_embeddings: 2048
  data:
    train:
      english: {path: wikimedia/wikipedia, subset: 20231101.en, weight: 1}
      thai: {path: wikimedia/wikipedia, subset: 20231101.th, weight: 1}
    max_length: 2048
  training:
    learning_rate: 4e-4
    lr_scheduler_type: cosine_with_min_lr
    lr_scheduler_kwargs: {min_lr_rate: 0.1}
    warmup_steps: 0.01
    adam_beta2: 0.95
    weight_decay: 0.1
    max_steps: 2000
    deepspeed: deepspeed_configs/zero1.json
  save_minutes: 30

# The rest matters only on a cluster. See docs/cluster.md.
environment:
  image: pytorch/pytorch:2.13.0-cuda13.0-cudnn9-runtime
  environment_variables: [PIP_BREAK_SYSTEM_PACKAGES=1]
log_policies:
  - {name: refused, pattern: "detllm: error:", action: cancel_retries}

# A Llama of about 100M parameters from scratch, on 2 billion tokens.
# Run tokenizer_english.yaml first. On a cluster, set model.tokenizer to the folder that it names.
name: llama-100m
entrypoint: python3 -m determined.launch.torch_distributed python3 -m determined_llm.worker
resources: {slots_per_trial: 1}
searcher: {name: single, metric: eval_loss}
hyperparameters:
  task: pretrain
  global_batch_size: 256
  model:
    architecture: llama
    tokenizer: runs/tokenizer-english
    config:
      hidden_size: 768
      intermediate_size: 2048
      num_hidden_layers: 12
      num_attention_heads: 12
      num_key_value_heads: 4
      max_position_embeddings: 1024
      tie_word_embeddings: true
  data:
    train: {path: wikimedia/wikipedia, subset: 20231101.en}
    max_length: 1024
  training:
    learning_rate: 6e-4
    lr_scheduler_type: cosine_with_min_lr
    lr_scheduler_kwargs: {min_lr_rate: 0.1}
    warmup_steps: 0.01
    adam_beta2: 0.95
    weight_decay: 0.1
    max_steps: 8000
  save_minutes: 30

# The rest matters only on a cluster. See docs/cluster.md.
environment:
  image: pytorch/pytorch:2.13.0-cuda13.0-cudnn9-runtime
  environment_variables: [PIP_BREAK_SYSTEM_PACKAGES=1]
log_policies:
  - {name: refused, pattern: "detllm: error:", action: cancel_retries}

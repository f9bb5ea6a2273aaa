# GPT-NeoX from scratch, in the shape and schedule of Pythia-1B (Biderman and others, 2023).
# To compare a run with the paper's tables, score it with evaluate_pythia.yaml.
name: pythia-1b
entrypoint: python3 -m determined.launch.torch_distributed python3 -m determined_llm.worker
resources: {slots_per_trial: 64}
searcher: {name: single, metric: eval_loss}
hyperparameters:
  task: pretrain
  global_batch_size: 1024
  model:
    architecture: gpt_neox
    tokenizer: EleutherAI/pythia-70m-deduped
    config:
      vocab_size: 50304
      hidden_size: 2048
      intermediate_size: 8192
      num_hidden_layers: 16
      num_attention_heads: 8
      max_position_embeddings: 2048
      rotary_pct: 0.25
      use_parallel_residual: true
  data:
    train: {path: EleutherAI/the_pile_deduplicated}
    max_length: 2048
  training:
    learning_rate: 3e-4
    lr_scheduler_type: cosine_with_min_lr
    lr_scheduler_kwargs: {min_lr_rate: 0.1}
    warmup_steps: 0.01
    adam_beta2: 0.95
    weight_decay: 0.01
    max_steps: 143000
    deepspeed: deepspeed_configs/zero1.json
  save_minutes: 30

# The rest matters only on a cluster. See docs/cluster.md.
environment:
  image: pytorch/pytorch:2.13.0-cuda13.0-cudnn9-runtime
  environment_variables: [PIP_BREAK_SYSTEM_PACKAGES=1]
log_policies:
  - {name: refused, pattern: "detllm: error:", action: cancel_retries}

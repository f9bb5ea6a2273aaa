# All weights of an 8B model on blocks of 128k tokens, each split over 8 cards of 80 GB.
name: long-context-8b
entrypoint: python3 -m determined.launch.torch_distributed python3 -m determined_llm.worker
resources: {slots_per_trial: 8}
searcher: {name: single, metric: eval_loss}
hyperparameters:
  task: pretrain
  global_batch_size: 8
  model: {name: meta-llama/Llama-3.1-8B}
  data:
    train: {path: emozilla/pg19}
    max_length: 131072
    holdout: 0.001
  parallel: {sequence: 8}
  mlp_tile_tokens: 4096
  training: {fsdp: true, activation_checkpointing: true, learning_rate: 1e-5, max_steps: 500}
  save_minutes: 30

# The rest matters only on a cluster. See docs/cluster.md.
environment:
  image: pytorch/pytorch:2.13.0-cuda13.0-cudnn9-runtime
  environment_variables: [PIP_BREAK_SYSTEM_PACKAGES=1]
log_policies:
  - {name: refused, pattern: "detllm: error:", action: cancel_retries}

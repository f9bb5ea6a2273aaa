# A Mistral from scratch, on 0.1% of English Wikipedia.
# Run tokenizer_english.yaml first. On a cluster, set model.tokenizer to the folder that it names.
name: mistral-scratch
entrypoint: python3 -m determined.launch.torch_distributed python3 -m determined_llm.worker
resources: {slots_per_trial: 1}
searcher: {name: single, metric: eval_loss}
hyperparameters:
  task: pretrain
  global_batch_size: 8
  model:
    architecture: mistral
    tokenizer: runs/tokenizer-english
    config: {num_hidden_layers: 11}
  data:
    train: {path: wikimedia/wikipedia, subset: 20231101.en, fraction: 0.001}
    max_length: 4096
  micro_batch_tokens: 4096
  training:
    optim: adafactor
    fp16: true
    activation_checkpointing: true
    learning_rate: 3e-4
    lr_scheduler_type: cosine
    warmup_steps: 0.05
    num_train_epochs: 1

# The rest matters only on a cluster. See docs/cluster.md.
environment:
  image: pytorch/pytorch:2.13.0-cuda13.0-cudnn9-runtime
  environment_variables: [PIP_BREAK_SYSTEM_PACKAGES=1]
log_policies:
  - {name: refused, pattern: "detllm: error:", action: cancel_retries}

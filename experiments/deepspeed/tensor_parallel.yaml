# Each layer is split over two slots, which share every batch.
name: support-tensor-parallel
entrypoint: python3 -m determined.launch.torch_distributed python3 -m determined_llm.worker
resources: {slots_per_trial: 2}
searcher: {name: single, metric: eval_loss}
hyperparameters:
  task: sft
  global_batch_size: 8
  model: {name: EleutherAI/pythia-70m-deduped}
  data:
    train: experiments/support/train.jsonl
    validation: experiments/support/validation.jsonl
    max_length: 512
  training:
    learning_rate: 1e-4
    num_train_epochs: 3
    deepspeed: deepspeed_configs/tensor_parallel.json

# The rest matters only on a cluster. See docs/cluster.md.
environment:
  image: pytorch/pytorch:2.13.0-cuda13.0-cudnn9-runtime
  environment_variables: [PIP_BREAK_SYSTEM_PACKAGES=1]
log_policies:
  - {name: refused, pattern: "detllm: error:", action: cancel_retries}

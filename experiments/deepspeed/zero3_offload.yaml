# ZeRO-3, with the optimizer state and the weights in the host's memory.
name: support-zero3-offload
entrypoint: python3 -m determined.launch.torch_distributed python3 -m determined_llm.worker
resources: {slots_per_trial: 2}
searcher: {name: single, metric: eval_loss}
hyperparameters:
  task: sft
  global_batch_size: 8
  model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
  data:
    train: experiments/support/train.jsonl
    validation: experiments/support/validation.jsonl
    max_length: 512
  training:
    learning_rate: 1e-4
    num_train_epochs: 3
    deepspeed: deepspeed_configs/zero3_offload.json

# The rest matters only on a cluster. See docs/cluster.md.
environment:
  image: pytorch/pytorch:2.13.0-cuda13.0-cudnn9-runtime
  environment_variables: [PIP_BREAK_SYSTEM_PACKAGES=1]
log_policies:
  - {name: refused, pattern: "detllm: error:", action: cancel_retries}

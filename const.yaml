# Teaches a small chat model to turn support messages into JSON tickets.
#   On this machine: detllm run const.yaml
#   On a cluster:    det experiment create const.yaml .
name: support-sft
entrypoint: python3 -m determined.launch.torch_distributed python3 -m determined_llm.worker
resources: {slots_per_trial: 1}
searcher: {name: single, metric: eval_loss}
hyperparameters:
  task: sft
  global_batch_size: 8
  model:
    name: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {r: 16, lora_alpha: 32}
  data:
    train: experiments/support/train.jsonl
    validation: experiments/support/validation.jsonl
    max_length: 512
  training:
    learning_rate: 1e-3
    num_train_epochs: 1
    warmup_steps: 0.1
  samples: 4
  evaluation: {metrics: [exact_match]}
  generation: {max_new_tokens: 48}

# The rest matters only on a cluster. See docs/cluster.md.
environment:
  image: pytorch/pytorch:2.13.0-cuda13.0-cudnn9-runtime
  environment_variables: [PIP_BREAK_SYSTEM_PACKAGES=1]
log_policies:
  - {name: refused, pattern: "detllm: error:", action: cancel_retries}

# Teaches a small vision-language model to read parcel labels. See docs/tutorial-pictures.md.
# `detllm init` draws the pictures. In a clone, run: python experiments/parcels/draw.py
name: parcels
entrypoint: python3 -m determined.launch.torch_distributed python3 -m determined_llm.worker
resources: {slots_per_trial: 1}
searcher: {name: single, metric: eval_loss}
hyperparameters:
  task: sft
  global_batch_size: 6
  model: {name: HuggingFaceTB/SmolVLM-256M-Instruct}
  images:
    processor: {do_image_splitting: false}  # One tile of 64 tokens for a picture, and not 17.
  lora: {r: 16, lora_alpha: 32}
  data:
    train: experiments/parcels/train.jsonl
    validation: experiments/parcels/validation.jsonl
  training: {learning_rate: 1e-3, num_train_epochs: 3, warmup_steps: 0.1, eval_strategy: epoch}
  samples: 3
  evaluation: {metrics: [exact_match]}
  generation: {max_new_tokens: 8}

# The rest matters only on a cluster. See docs/cluster.md.
environment:
  image: pytorch/pytorch:2.13.0-cuda13.0-cudnn9-runtime
  environment_variables: [PIP_BREAK_SYSTEM_PACKAGES=1]
log_policies:
  - {name: refused, pattern: "detllm: error:", action: cancel_retries}

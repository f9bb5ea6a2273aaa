# Tunes on a reward: the right sum, within 12 tokens. The model has to learn to be brief.
name: sums-grpo
entrypoint: python3 -m determined.launch.torch_distributed python3 -m determined_llm.worker
resources: {slots_per_trial: 1}
searcher: {name: single, metric: eval_reward, smaller_is_better: false}
hyperparameters:
  task: grpo
  global_batch_size: 4
  model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
  lora: {r: 16, lora_alpha: 32}
  data:
    train: experiments/sums/train.jsonl
    validation: experiments/sums/validation.jsonl
    system: You are a calculator.
  grpo: {num_generations: 8, num_generations_eval: 2, max_completion_length: 12}
  rewards:
    correct: {metric: numeric_match}
    brief: {function: "experiments/sums/rewards.py:brief", weight: 0.1}
  training: {learning_rate: 5e-4, max_steps: 24, eval_steps: 12}

# The rest matters only on a cluster. See docs/cluster.md.
environment:
  image: pytorch/pytorch:2.13.0-cuda13.0-cudnn9-runtime
  environment_variables: [PIP_BREAK_SYSTEM_PACKAGES=1]
log_policies:
  - {name: refused, pattern: "detllm: error:", action: cancel_retries}

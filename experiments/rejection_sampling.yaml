# Samples four answers to each sum, and keeps the briefest right one as a row to train on.
name: sums-answers
entrypoint: python3 -m determined.launch.torch_distributed python3 -m determined_llm.worker
resources: {slots_per_trial: 1}
searcher: {name: single, metric: none}
hyperparameters:
  task: curate
  model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}  # A larger model makes a better teacher.
  input: experiments/sums/train.jsonl
  generation: {n: 4, temperature: 0.7, max_new_tokens: 24, system: You are a calculator.}
  rewards:
    correct: {metric: numeric_match}
    brief: {function: "experiments/sums/rewards.py:brief", weight: 0.1}
  curate: {min_reward: 1}

# The rest matters only on a cluster. See docs/cluster.md.
environment:
  image: pytorch/pytorch:2.13.0-cuda13.0-cudnn9-runtime
  environment_variables: [PIP_BREAK_SYSTEM_PACKAGES=1]
log_policies:
  - {name: refused, pattern: "detllm: error:", action: cancel_retries}

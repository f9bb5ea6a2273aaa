# Tunes on episodes with a tool: the model calls a calculator, and is rewarded for the right answer.
# Run calculator_examples.yaml first. On a cluster, set model.name to that experiment:ID.
# Then score the answers on experiments/calculator/test.jsonl and the calls on
# experiments/calculator/calls.jsonl as docs/tutorial-calculator.md does.
name: calculator-grpo
entrypoint: python3 -m determined.launch.torch_distributed python3 -m determined_llm.worker
resources: {slots_per_trial: 1}
searcher: {name: single, metric: reward, smaller_is_better: false}
hyperparameters:
  task: grpo
  global_batch_size: 6
  model: {name: runs/calculator-examples}
  lora: true
  data:
    train: experiments/calculator/train.jsonl
    validation: false
    max_length: 256
  agent:
    tools: ["experiments/calculator/tools.py:calculator"]
    max_turns: 2
  grpo: {num_generations: 4, max_completion_length: 80}
  rewards:
    correct: {metric: numeric_match}
    used_tool: {function: "experiments/calculator/tools.py:used_tool", weight: 0.1}
  training: {learning_rate: 5e-5, max_steps: 10}

# The rest matters only on a cluster. See docs/cluster.md.
environment:
  image: pytorch/pytorch:2.13.0-cuda13.0-cudnn9-runtime
  environment_variables: [PIP_BREAK_SYSTEM_PACKAGES=1]
log_policies:
  - {name: refused, pattern: "detllm: error:", action: cancel_retries}

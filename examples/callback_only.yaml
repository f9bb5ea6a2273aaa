# Runs a Trainer script of your own, with only the callback added.
name: callback-only
entrypoint: python3 -m determined.launch.torch_distributed python3 examples/callback_only.py
resources: {slots_per_trial: 1}
searcher: {name: single, metric: eval_loss}
hyperparameters:
  model: distilbert/distilgpt2
  training:
    learning_rate: 1e-4
    max_steps: 20

# The rest matters only on a cluster. See docs/cluster.md.
environment:
  image: pytorch/pytorch:2.13.0-cuda13.0-cudnn9-runtime
  environment_variables: [PIP_BREAK_SYSTEM_PACKAGES=1]
log_policies:
  - {name: refused, pattern: "detllm: error:", action: cancel_retries}

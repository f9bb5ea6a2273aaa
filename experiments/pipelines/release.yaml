# Searches and scores. If the best model is good enough, exports it and answers a file with it.
name: support-release
entrypoint: python3 -m determined_llm.worker
resources: {slots_per_trial: 0}
searcher: {name: single, metric: stages}
hyperparameters:
  task: pipeline
  stages:
    - {name: tune, config: searchers/adaptive_asha.yaml}
    - name: score
      config: experiments/evaluate.yaml
      set: {model.name: "${tune}"}
      require: {token_f1: {min: 0.5}}
    - name: publish
      config: experiments/export.yaml
      set: {model.name: "${tune}"}
      after: [score]
    - name: answer
      config: experiments/infer.yaml
      set: {model.name: "${publish}"}

# The rest matters only on a cluster, where the stages inherit it. See docs/cluster.md.
max_restarts: 20
environment:
  image: pytorch/pytorch:2.13.0-cuda13.0-cudnn9-runtime
  environment_variables: [PIP_BREAK_SYSTEM_PACKAGES=1]
log_policies:
  - {name: refused, pattern: "detllm: error:", action: cancel_retries}

# Cleans raw rows, has a teacher answer them, and trains on its right answers. If the model is good
# enough, exports it.
name: sums-release
entrypoint: python3 -m determined_llm.worker
resources: {slots_per_trial: 0}
searcher: {name: single, metric: stages}
hyperparameters:
  task: pipeline
  stages:
    - name: clean
      config: experiments/curate.yaml
      set:
        input: experiments/sums/raw.jsonl
        curate.exclude: ["experiments/sums/validation.jsonl"]
    - name: teach
      config: experiments/rejection_sampling.yaml
      set: {input: "${clean}"}
      require: {outputs: {min: 30}, errors: {max: 0}}
    - name: tune
      config: experiments/sft.yaml
      set: {data.train: "${teach}"}
    - name: score
      config: experiments/evaluate.yaml
      set:
        model.name: "${tune}"
        input: experiments/sums/validation.jsonl
        generation.max_new_tokens: 24
        evaluation: {metrics: [numeric_match], against: base}
      require: {numeric_match: {min: 0.6}}
    - name: publish
      config: experiments/export.yaml
      set: {model.name: "${tune}"}
      after: [score]

# The rest matters only on a cluster, where the stages inherit it. See docs/cluster.md.
max_restarts: 20
environment:
  image: pytorch/pytorch:2.13.0-cuda13.0-cudnn9-runtime
  environment_variables: [PIP_BREAK_SYSTEM_PACKAGES=1]
log_policies:
  - {name: refused, pattern: "detllm: error:", action: cancel_retries}

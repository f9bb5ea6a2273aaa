# Teaches a model a new language, from its tokenizer to the exported model.
name: thai
entrypoint: python3 -m determined_llm.worker
resources: {slots_per_trial: 0}
searcher: {name: single, metric: stages}
hyperparameters:
  task: pipeline
  stages:
    - {name: tokenizer, config: experiments/tokenizer_thai.yaml}  # It trains one, and merges it.
    - name: prepare
      config: experiments/prepare.yaml
      set:
        prepare_for: pretrain
        model: {name: HuggingFaceTB/SmolLM2-135M, tokenizer: "${tokenizer}"}
        data: {train: {path: wikimedia/wikipedia, subset: 20231101.th}, max_length: 1024}
    - name: pretrain
      config: experiments/new_language.yaml
      set: {model.tokenizer: "${tokenizer}", data.train: "${prepare}"}
    - name: score
      config: experiments/evaluate.yaml
      set:
        model.name: "${pretrain}"
        input: {path: wikimedia/wikisource, subset: 20231201.th, split: "train[:200]"}
        evaluation: {against: base}  # Compare bits_per_byte, since the tokenizers differ.
        generation: {}
    - name: publish
      config: experiments/export.yaml
      set: {model.name: "${pretrain}"}
      after: [score]

# The rest matters only on a cluster, where the stages inherit it. See docs/cluster.md.
max_restarts: 20
environment:
  image: pytorch/pytorch:2.13.0-cuda13.0-cudnn9-runtime
  environment_variables: [PIP_BREAK_SYSTEM_PACKAGES=1]
log_policies:
  - {name: refused, pattern: "detllm: error:", action: cancel_retries}

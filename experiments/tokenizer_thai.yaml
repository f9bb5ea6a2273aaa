# SmolLM2's vocabulary, extended to Thai for new_language.yaml.
name: tokenizer-thai
entrypoint: python3 -m determined_llm.worker
resources: {slots_per_trial: 0}
searcher: {name: single, metric: none}
hyperparameters:
  task: tokenizer
  tokenizer: {algorithm: bpe, vocab_size: 8000, merge_into: HuggingFaceTB/SmolLM2-135M}
  data:
    train:
      thai: {path: wikimedia/wikipedia, subset: 20231101.th, fraction: 0.2}

# The rest matters only on a cluster. See docs/cluster.md.
environment:
  image: pytorch/pytorch:2.13.0-cuda13.0-cudnn9-runtime
  environment_variables: [PIP_BREAK_SYSTEM_PACKAGES=1]
log_policies:
  - {name: refused, pattern: "detllm: error:", action: cancel_retries}

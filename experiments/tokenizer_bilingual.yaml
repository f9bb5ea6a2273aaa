# The vocabulary of llama_1b_bilingual.yaml.
name: tokenizer-bilingual
entrypoint: python3 -m determined_llm.worker
resources: {slots_per_trial: 0}
searcher: {name: single, metric: none}
hyperparameters:
  task: tokenizer
  tokenizer: {algorithm: bpe, vocab_size: 48000}
  data:
    train:
      english: {path: wikimedia/wikipedia, subset: 20231101.en, fraction: 0.01}
      thai: {path: wikimedia/wikipedia, subset: 20231101.th, fraction: 0.2}

# The rest matters only on a cluster. See docs/cluster.md.
environment:
  image: pytorch/pytorch:2.13.0-cuda13.0-cudnn9-runtime
  environment_variables: [PIP_BREAK_SYSTEM_PACKAGES=1]
log_policies:
  - {name: refused, pattern: "detllm: error:", action: cancel_retries}

# The zero-shot tasks of the Pythia paper's evaluation tables, for a run of pythia_1b.yaml
# beside the published model. On a cluster, write `name: experiment:ID`.
name: pythia-evaluate
entrypoint: python3 -m determined.launch.torch_distributed python3 -m determined_llm.worker
resources: {slots_per_trial: 1}
searcher: {name: single, metric: none}
hyperparameters:
  task: evaluate
  model: {name: runs/pythia-1b}
  evaluation:
    lm_eval: [lambada_openai, piqa, winogrande, wsc, arc_easy, arc_challenge, sciq, logiqa]
    against: EleutherAI/pythia-1b-deduped
  engine: {batch_size: 16}

# The rest matters only on a cluster. See docs/cluster.md.
environment:
  image: pytorch/pytorch:2.13.0-cuda13.0-cudnn9-runtime
  environment_variables: [PIP_BREAK_SYSTEM_PACKAGES=1]
log_policies:
  - {name: refused, pattern: "detllm: error:", action: cancel_retries}

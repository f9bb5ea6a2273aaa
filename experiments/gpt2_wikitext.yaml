# Continues gpt2's pretraining on WikiText-2 from the Hub.
name: gpt2-wikitext
entrypoint: python3 -m determined.launch.torch_distributed python3 -m determined_llm.worker
resources: {slots_per_trial: 1}
searcher: {name: single, metric: eval_loss}
hyperparameters:
  task: pretrain
  global_batch_size: 8
  model:
    name: openai-community/gpt2
  data:
    train: {path: Salesforce/wikitext, subset: wikitext-2-raw-v1, split: train}
    validation: {path: Salesforce/wikitext, subset: wikitext-2-raw-v1, split: validation}
    max_length: 1024
  training:
    learning_rate: 5e-5
    num_train_epochs: 3

# The rest matters only on a cluster. See docs/cluster.md.
environment:
  image: pytorch/pytorch:2.13.0-cuda13.0-cudnn9-runtime
  environment_variables: [PIP_BREAK_SYSTEM_PACKAGES=1]
log_policies:
  - {name: refused, pattern: "detllm: error:", action: cancel_retries}

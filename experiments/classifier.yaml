# Routes tickets to 24 queues, from a CSV. The prompt is saved with the model.
# Test it on experiments/routing/test.csv afterwards.
name: routing
entrypoint: python3 -m determined.launch.torch_distributed python3 -m determined_llm.worker
resources: {slots_per_trial: 1}
searcher: {name: single, metric: eval_loss}
hyperparameters:
  task: sft
  global_batch_size: 16
  model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
  lora: {r: 16, lora_alpha: 32}
  data:
    train: experiments/routing/train.csv
    system: You route support tickets.
    prompt_template: "Ticket: {text}"
    columns: {completion: category}
  training: {learning_rate: 1e-3, num_train_epochs: 2, warmup_steps: 0.1}
  early_stopping: {patience: 2}
  evaluation: {metrics: [labels]}
  generation: {choices: true}

# The rest matters only on a cluster. See docs/cluster.md.
environment:
  image: pytorch/pytorch:2.13.0-cuda13.0-cudnn9-runtime
  environment_variables: [PIP_BREAK_SYSTEM_PACKAGES=1]
log_policies:
  - {name: refused, pattern: "detllm: error:", action: cancel_retries}

# A small Llama whose feed-forward layers are GPT-NeoX's, and one of our own.
name: hybrid
entrypoint: python3 -m determined.launch.torch_distributed python3 -m determined_llm.worker
resources: {slots_per_trial: 1}
searcher: {name: single, metric: eval_loss}
hyperparameters:
  task: sft
  global_batch_size: 8
  model:
    architecture: llama
    tokenizer: HuggingFaceTB/SmolLM2-135M-Instruct
    config:
      hidden_size: 128
      intermediate_size: 512
      num_hidden_layers: 4
      num_attention_heads: 4
      num_key_value_heads: 2
      max_position_embeddings: 512
      tie_word_embeddings: true
    modules:
      model.layers.[012].mlp: experiments/hybrid/modules.py:GPTNeoXMLP
      model.layers.3.mlp: experiments/hybrid/modules.py:SquaredReluMLP
  data:
    train: experiments/support/train.jsonl
    validation: experiments/support/validation.jsonl
    max_length: 512
  training: {learning_rate: 3e-3, num_train_epochs: 5}
  samples: 2

# The rest matters only on a cluster. See docs/cluster.md.
environment:
  image: pytorch/pytorch:2.13.0-cuda13.0-cudnn9-runtime
  environment_variables: [PIP_BREAK_SYSTEM_PACKAGES=1]
log_policies:
  - {name: refused, pattern: "detllm: error:", action: cancel_retries}

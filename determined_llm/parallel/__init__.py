"""Distributed training backends: where weights are stored, and when gradients are synchronized.

- `ddp.Parallelism` is the interface. It also implements the default, a full copy on each rank.
- `fsdp`, `deepspeed` and `onebit` hold its subclasses. `muon` holds the Muon optimizer.
- `sharding` shards a model with FSDP2, and `checkpoints` saves the shards for resuming.
- `parking` loads a model that does not fit in memory, and `saving` writes one file by file.
- `upstream` holds the Trainer subclass that calls a `Parallelism`, and every use of a private API
  of transformers or torch.
"""

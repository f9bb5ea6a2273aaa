"""Decides where a model's weights live, and when the ranks combine their gradients.

- `ddp.Parallelism` is the interface, and also the default: a whole copy on each rank.
- `fsdp`, `deepspeed` and `onebit` hold its subclasses, and `muon` an optimizer that they can use.
- `sharding` cuts a model up for FSDP2, and `checkpoints` stores the shards for a resume.
- `parking` loads a model that does not fit in memory, and `saving` writes it file by file.
- `upstream` has the Trainer subclass that calls a `Parallelism`, and all private names that we use.
"""

"""Trains a model: everything between prepared data and a checkpoint. `tasks/train.py` drives it.

A step is the set of examples for one optimizer update. It depends only on the seed and the step's
number, and passes through these modules:

- `steps` builds each step from the prepared (tokenized) data.
- `methods/` defines the step's loss. A method accesses the run through a `context`.
- `micro_batches` distributes the step over the ranks and their micro-batches.
- `prefix_sharing` decides whether a prefix that examples have in common is computed only once.
- `trainer` runs the passes and the optimizer, and `metrics` accumulates their metrics.

`inputs` loads the tokenizer, the model's config and the data, and `build` assembles the trainer.
`optimizations` chooses the fastest way to run the model that passes a numerical check. `run` trains
and exports the final model. `policy` generates with the model being trained, for `rollouts/` and
for the held-out `samples`. `pictures` sets a vision-language model's tower up.
"""

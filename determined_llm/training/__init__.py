"""Trains a model: everything between prepared data and a checkpoint. `tasks/train.py` drives it.

A step is a fixed set of examples, which depends only on the seed and the step's number. It passes
through these parts:

- `steps` builds each step from the prepared data.
- `methods/` says what the step's loss is. A method sees the run through a `context`.
- `micro_batches` deals the step to the ranks and their micro-batches.
- `trainer` runs the passes and the optimizer, and `metrics` adds up what they report.

Around them, `inputs` loads the model's description and the data, `build` puts the trainer together,
`optimizations` chooses the fastest proved way to run the model, and `run` trains and delivers the
result. `policy` generates with the model in training, for `rollouts/` and for held-out `samples`.
"""

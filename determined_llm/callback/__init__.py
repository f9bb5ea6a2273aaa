"""Turns a Trainer's events into reports, checkpoints and pauses, for jobs and for users' scripts.

- `events` has `DeterminedCallback`, which runs each `train()` as a `session.Session`.
- The session reports through `metrics`, and stores checkpoints through `saving`. It ends a run
  that `divergence` finds broken, and gives a searcher the validations that `searching` asks for.
- `resuming`, `weights` and `resharding` continue from a checkpoint, or start from its weights.
- `hparams` applies a trial's hyperparameters to a script's Trainer.
- `upstream` has everything that reaches into the Trainer where it offers no event.

Throughout this package, a "job" is a training run that this library builds from a YAML config, and
a "script" is a user's own code with its own Trainer. A "trial" is one run as Determined sees it;
off a cluster, a local run folder plays that part.
"""

"""Does on one machine what Determined's master and agents do on a cluster.

`run` is the entry point. `folder` decides whether a job may use a run folder, `ranks` starts a
trial's processes and owns their signals, and `search` runs a search's trials side by side.
`recording` writes a run's `job.yaml`, `repeating` reads it as an experiment, and `pinning` holds
that to the run's model and step size. `cleaning` removes the checkpoints that neither their runs
nor others need.
"""

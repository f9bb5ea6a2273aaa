"""Runs a pipeline: a list of ordinary experiments, called stages, that use each other's results.

`driver` starts each stage when its turn comes, through a `Runner`: `local` has the runner for this
machine, and `cluster` has the runner for a Determined cluster. `stages` builds a stage's experiment
and its identity (all that its result depends on), with what `inheritance` hands down from the
pipeline. `checking` finds a pipeline's mistakes before anything starts, and `results` a result that
has changed since its stage wrote it.
"""

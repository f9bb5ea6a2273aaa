"""Runs a pipeline: a list of ordinary experiments, called stages, that use each other's results.

`driver` starts each stage when its turn comes, through a `Runner`: that of `local` on this
machine, or that of `cluster` on a master. `stages` builds a stage's experiment and its identity,
and `checking` finds a pipeline's mistakes before anything starts.
"""

"""The `Trial` interface, on Determined's Core API or on a run folder, and the master's client.

Only this package imports Determined. A trial is one run of a job, by one process for each slot.
These processes are its "ranks", and rank 0 is the "chief".

- `trial` defines the interface, and `opening` picks its implementation from what `launch` reads.
- `local` is a trial on one machine, and `tracked` also shows that in a master's Web UI.
- `cluster` is a trial under Determined. `reporter` sends its metrics, `uploads` its checkpoints.
- `hangs` names a rank that the others waited for in vain.
- `output_store` keeps results that are not checkpoints, `scores_store` those of an evaluation, and
  `folders` writes a result that is one whole folder.
- `master`, `experiments` and `registry` ask a master for things, as `det` does.
- `detignore` keeps results and credentials out of what `det` uploads.
- `upstream` holds every private name of Determined's that we use.
"""

"""The `Trial` interface, on Determined's Core API or on a run folder, and the master's client.

Only this package imports Determined. A trial is one run of a job, by one process for each slot (a
GPU, or a share of a CPU machine). These processes are its "ranks", and rank 0 is the "chief". The
"master" is Determined's central server.

- `trial` defines the interface, and `opening` picks its implementation from what `launch` reads.
- `local` is a trial on one machine, and `tracked` also shows such a trial in a master's Web UI.
- `cluster` is a trial under Determined. `reporter` sends its metrics, `uploads` its checkpoints.
- `hardware` describes a trial's devices, and finds GPUs that torch cannot use.
- `hangs` finds out which rank hung or died when a collective call fails.
- `output_store` keeps results that are not checkpoints, `scores_store` an evaluation's results, and
  `folders` writes a result that is one whole folder.
- `master`, `experiments` and `registry` are clients of the master, like the `det` command.
- `detignore` keeps results and credentials out of what `det` uploads.
- `upstream` wraps every use of Determined's private API.
"""

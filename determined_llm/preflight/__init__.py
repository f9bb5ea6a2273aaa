"""`detllm check`: finds a job's mistakes before it runs, without reading any weights.

- `check` is the entry point. It collects all error messages and informational notes.
- `slips` finds wrong keys and missing files before any slow import, also for the commands that run.
- `contents` lists the checks of one job. It opens the job's models through `visibility`, which
  skips those that this machine cannot access, and reads the first rows of data through `sources`.
- `memory` says whether the job fits its devices, and which settings would make it fit.
- `cluster` finds what would fail only on a cluster, and `leaks` what should not be uploaded.
- `pictures` finds the rows' pictures that a cluster would not see.
- `rejection` checks the model and the rewards of a `curate` job that samples answers.
- `needs` says which optional libraries a container must install for a job.
- `rehearsal` does a trial run of a few training steps, for `--rehearse`. It does load weights.
  `shrinking` makes the small model that it trains in place of a large one.
"""

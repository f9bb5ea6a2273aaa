"""`detllm check`: finds a job's mistakes before it runs, without reading any weights.

- `check` is the entry point. It collects all problems and notes.
- `contents` lists the checks of one job. It finds the job's models through `visibility`, which
  knows what cannot be seen from this machine, and tries the first rows of data through `sources`.
- `memory` says whether the job fits its devices, and which settings would make it fit.
- `cluster` finds what would fail only on a cluster, and `leaks` what should not be uploaded.
- `rehearsal` really trains for a few steps, for `--rehearse`.
"""

"""Sorts rows of data into those to keep and those to drop, for the task `curate`.

- `screening` is the entry point. It decides about every row, on all ranks, and can resume.
  `checking` tries it on the first rows, for `detllm check`.
- `rows` reads the input, `places` keeps the output apart from it, and `pictures` keeps the paths
  of pictures valid.
- `junk`, `leaks` and `filters` each judge one row by itself.
- `content` says which parts of a row are compared with other rows, and `other_columns` which of its
  columns without a role. `shingles` hashes the parts, `buckets` finds the rows that may be alike,
  and `likeness` decides whether two of them are copies.
- `near_copies` runs those comparisons, and `reasons` names why a row goes.
- `sampling` is the entry point of rejection sampling. `questions` reads its prompts, `candidates`
  holds the answers, `scorers` rewards them, `selection` chooses among them, and `checks` refuses
  what would fail.
- `examples` gathers what the report shows.
"""

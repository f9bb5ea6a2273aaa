"""Scores a model: on answers beside references, on perplexity, and on lm-eval's tasks.

- `scoring` runs the stages of one model's evaluation, and `answer_rows` says how answers are
  stored. The stages use `perplexity`, `metrics`, `judge`, `overlap` and `harness` (lm-eval).
- `metrics` scores `cases`, each an answer beside its reference. Training uses it too. It draws on
  `words`, `numerals`, `mathematics`, `breakdowns` and `user_metrics`.
- `intervals` gives every score its 95% interval.
- `export_proof` checks that an exported model computes what its source does.
"""

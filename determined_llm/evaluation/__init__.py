"""Scores a model: on answers beside references, on perplexity, and on lm-eval's tasks.

- `scoring` runs the stages of one model's evaluation, and `answer_rows` says how answers are
  stored. The stages use `perplexity`, `metrics`, `judge`, `overlap` and `harness` (lm-eval).
- `metrics` scores `cases`, each an answer beside its reference. Training uses it too. It draws on
  `words`, `numerals`, `mathematics`, `breakdowns`, `call_scores` and `user_metrics`.
- `call_matching` compares tool calls, as values or by `leaderboard_rules`.
- `voting` gives pass@k and the majority's score, where each row has several samples.
- `intervals` gives every score its 95% interval.
- `export_proof` checks that an exported model computes what its source does.
  `export_pictures` has the parts that need a picture.
"""

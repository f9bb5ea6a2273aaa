"""Runs the user's tools and environments, which answer a model's replies in an episode.

- `toolkit` loads the code that a job's `agent` section names, and describes its tools.
- `partner` is the user's side of one episode: it resets the environment, and runs the calls.
- `threads` calls the user's code beside the engine, with a time limit.
- `answers` plays an episode for each input row of `infer` and `evaluate`.
- `rehearsal` plays one episode without a model, for `detllm check`.

The loop that alternates between the model and a partner is in `inference/episodes.py`.
"""

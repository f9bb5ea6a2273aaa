"""Turns a job's files into the examples that it trains on.

`reading/` finds a source's files, streams their rows, and says what each row means. `tokens/`
turns those rows into tokens, stores them in shards, splits off the validation rows, and puts the
examples in order. `tokens/` imports `reading/`, and never the other way round.
"""

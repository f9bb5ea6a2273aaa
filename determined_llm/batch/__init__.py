"""Resumable work on numbered rows, each of which is kept exactly once. It knows nothing of models.

- `sharing` has `map_rows`, the entry point. It deals the rows to the ranks and honours pauses.
- `ledger` stores finished rows as they come, and merges them into one result file at the end.
- `writers` writes a stream of rows as JSON Lines, CSV or Parquet.
"""

"""Resumable processing of a dataset's rows, with each row's result kept exactly once.

This package knows nothing about models.

- `sharing` has `map_rows`, the entry point. It divides the rows among the ranks and handles pauses.
- `ledger` stores finished rows as they come, and merges them into one result file at the end.
- `parts` defines a row's result, and the format of the ledger's files.
- `writers` writes a stream of rows as JSON Lines, CSV or Parquet.
"""

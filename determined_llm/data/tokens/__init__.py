"""Turns rows into tokens, stores them, and says in which order a job trains on them.

Start at `prepared.prepare`, which gives a job its training and validation examples.

- Rows become examples in `encoding`. `origins` notes where each example came from, and `accounts`
  what became of the other rows.
- Examples are stored in a *prepared folder*: Arrow files called *shards* (`store`, `shards`) and a
  `manifest`. `preparing` writes such a folder through `shard_writer` and `workers`, for the task
  `prepare` and for the `cache` alike. A small source is one shard.
- `uses` says what a job does with each source, `holdout` chooses the validation rows, and `order`
  shuffles and mixes the rest.
- `summary`, `preview` and `overlap` tell the user about the data. `digests` and `migration` let a
  resume prove that the data is the same.
"""

"""Has a model answer prompts: for `infer`, `evaluate` and `chat`, and during training.

- `requests` defines what an engine takes and gives: `Request`, `Answer` and `Sample`.
- `model` holds the `InferenceModel`, from which `engines/` opens an engine.
- `inputs` and `batch_requests` turn a file's rows into requests, and `readings` reports how.
  `outputs` turns answers into rows.
- `answering` joins those parts for a job that answers a whole file. `ledgers` stores that job's
  finished rows, so that it can resume.
- `episodes` samples conversations of one or more turns. `trajectories` holds one, with the tokens
  that training needs, and `agents/` runs the user's tools and environments in it.
  `opened_pictures` gives the user's code a row's pictures.
- `settings` fills in a job's `generation` section, and `schemas` reads and enforces JSON Schemas.
"""

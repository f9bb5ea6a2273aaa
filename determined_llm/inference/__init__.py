"""Has a model answer prompts: for `infer`, `evaluate` and `chat`, and during training.

- `requests` defines what an engine takes and gives: `Request`, `Answer` and `Sample`.
- `model` holds the `InferenceModel`, from which `engines/` opens an engine.
- `inputs` turns rows of a file into requests, and `outputs` turns answers into rows.
- `answering` joins those parts for a job that answers a whole file.
- `episodes` samples conversations of one or more turns, with the tokens that training needs.
- `settings` completes a job's `generation` section, and `schemas` reads and enforces JSON Schemas.
"""

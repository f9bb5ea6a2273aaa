"""Reads an experiment file, and turns its `hyperparameters` into a validated `Job`.

Importing this package does not import torch, so that the command line starts quickly. A "section"
is a mapping in the YAML file, such as `data`. A "problem" is a validation error message for the
user.

- `model`, `data`, `methods`, `training`, `parallel`, `engines`, `inference`, `curate` and `stages`
  each define the settings of one subject, and a `problems` function or method that reports invalid
  combinations of them. `tasks` describes each task, and `fields` has the shared field types.
- `job` combines the sections into a `Job`. The modules above never import `job`: their `problems`
  takes the sections that it needs, or a Protocol that lists the attributes that it reads.
- `named_inputs` lists the data, models and files that a `Job` refers to.
- `validation` builds a `Job`, and gathers the problems of all sections into one error.
- `trainer_arguments` fills in the Trainer's defaults once the data is known, and `resume` says
  which settings a resumed run may change.
- `retention` says which checkpoints a cluster must keep for a job's result.
- `experiment`, `sections` and `search` cover the rest of the file, which belongs to Determined.
- `schema` writes the JSON Schema, docs/reference.md and docs/combinations.md.
"""

"""Reads an experiment file, and turns its `hyperparameters` into a checked `Job`.

Nothing here imports torch when it is imported, so that the command line starts quickly.

- Each subject has one file, with its settings and a function `problems` that lists the settings
  that do not work together: `model`, `data`, `methods`, `training`, `parallel`, `engines`,
  `inference` and `stages`. `tasks` is the table of tasks, and `fields` has the common parts.
- `job` joins the subjects into a `Job`. A subject never imports `job`: its `problems` takes the
  sections that it needs, or a Protocol that lists the parts of a job that it reads.
- `validation` builds a `Job`, and gathers the problems of all subjects into one error.
- `trainer_arguments` fills in the Trainer's defaults once the data is known, and `resume` says
  what a resumed run may change.
- `experiment` and `search` cover the rest of the file, which belongs to Determined.
- `schema` writes the JSON Schema, docs/reference.md and docs/combinations.md.
"""

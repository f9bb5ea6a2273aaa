"""What a run leaves behind for people and for later runs.

`run_folder` and `job_file` define the stored files, `history` gives a checkpoint the metrics so
far, and `places` says what a new result may replace. `inventory` lists runs, `results` ranks a
search's trials, `stages` describes a pipeline's stages, and `scores` and `data_table` make tables.
`report`, `charts` and `comparison` turn these into pages.
"""

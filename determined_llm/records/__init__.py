"""What a run leaves behind for people and for later runs.

`run_folder` and `job_file` define the stored files, and `places` says what a new
result may replace. `results` ranks a search's trials, `stages` describes a pipeline's stages, and
`scores` and `data_table` make tables. `report`, `charts` and `comparison` turn these into pages.
"""

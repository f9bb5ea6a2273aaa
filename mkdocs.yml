site_name: determined-llm
site_dir: runs/site
theme: {name: readthedocs, highlightjs: false}
validation: {omitted_files: warn, unrecognized_links: warn, anchors: warn}
nav:
  - index.md
  - Tutorials: [tutorial-classifier.md, tutorial-cluster.md, tutorial-reward.md, tutorial-calculator.md, tutorial-pictures.md]
  - Training: [jobs.md, checking.md, recipes.md, models.md, methods.md, agents.md, search.md, runs.md]
  - Data: [data.md, files.md, images.md, curating.md, rejection-sampling.md, storage.md, tokenizers.md]
  - Using a model: [evaluation.md, inference.md, export.md]
  - Scale: [memory.md, scaling.md, deepspeed.md, cluster.md, pipelines.md]
  - Coming from elsewhere: [callback.md, migrating.md]
  - Look up: [reference.md, combinations.md, status.md, measurements.md]
  - The code: [contributing.md, architecture.md]

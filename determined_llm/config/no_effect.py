from determined_llm.config.trainer_arguments import without_effect  # noqa: F401  # MOVED

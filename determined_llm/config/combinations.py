from determined_llm.config.schema import combinations  # noqa: F401  # MOVED

from determined_llm.config.validation import conflicts  # noqa: F401  # MOVED

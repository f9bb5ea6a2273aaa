from determined_llm.runtime.local import judge_at_rungs as is_stopped  # noqa: F401  # MOVED

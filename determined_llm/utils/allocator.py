from determined_llm.utils.libraries import tune_allocator as tune_allocator  # MOVED

from determined_llm.data.tokens.accounts import refuse_lost_data as refuse_losses  # noqa: F401  # MOVED

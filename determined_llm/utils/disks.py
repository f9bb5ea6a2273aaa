from determined_llm.utils.outages import writing_to as writing_to  # MOVED

from determined_llm.config.search import Searcher  # noqa: F401  # MOVED

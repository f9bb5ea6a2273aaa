from determined_llm.config.search import SearchSpace  # noqa: F401, I001  # MOVED
from determined_llm.config.search import as_constants  # noqa: F401  # MOVED

from determined_llm.config.inference import PERPLEXITY_KEYS  # noqa: F401, I001  # MOVED
from determined_llm.config.data import TEMPLATE_KEYS  # noqa: F401  # MOVED

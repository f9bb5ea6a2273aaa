from determined_llm.config.parallel import DeepSpeed  # noqa: F401, I001  # MOVED
from determined_llm.config.job import without_deepspeed  # noqa: F401  # MOVED

from determined_llm.config.job import NamedInput as Named  # noqa: F401, I001  # MOVED
from determined_llm.config.job import named_inputs  # noqa: F401  # MOVED
from determined_llm.config.job import own_files  # noqa: F401  # MOVED
from determined_llm.config.job import sources_of  # noqa: F401  # MOVED

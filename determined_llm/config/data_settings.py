from determined_llm.config.data import ColumnRole  # noqa: F401, I001  # MOVED
from determined_llm.config.data import Data  # noqa: F401  # MOVED
from determined_llm.config.data import Source  # noqa: F401  # MOVED

from determined_llm.utils.trees import differences  # noqa: F401, I001  # MOVED
from determined_llm.utils.trees import flatten  # noqa: F401  # MOVED
from determined_llm.utils.trees import map_texts  # noqa: F401  # MOVED
from determined_llm.utils.trees import merged  # noqa: F401  # MOVED
from determined_llm.utils.trees import parse_yaml  # noqa: F401  # MOVED
from determined_llm.utils.trees import read_yaml  # noqa: F401  # MOVED
from determined_llm.utils.trees import to_yaml  # noqa: F401  # MOVED

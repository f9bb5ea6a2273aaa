from determined_llm.evaluation.cases import Calls  # noqa: F401, I001  # MOVED
from determined_llm.evaluation.cases import Case  # noqa: F401  # MOVED

# ruff: noqa
# fmt: off
from determined_llm.forward import score as score  # noqa: F401  # MOVED

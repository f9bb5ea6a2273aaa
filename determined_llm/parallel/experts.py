# ruff: noqa
# fmt: off
from determined_llm.parallel.sharding import expert_layers as expert_layers  # noqa: F401  # MOVED

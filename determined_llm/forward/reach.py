# ruff: noqa
# fmt: off
from determined_llm.forward.attention_layers import Reach as Reach  # noqa: F401  # MOVED
from determined_llm.forward.attention_layers import correct_temperature as correct_temperature  # noqa: F401  # MOVED
from determined_llm.forward.attention_layers import measure_attention as measure_attention  # noqa: F401  # MOVED

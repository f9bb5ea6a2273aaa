from determined_llm.config.fields import checked_value  # noqa: F401, I001  # MOVED
from determined_llm.config.fields import enum_of  # noqa: F401  # MOVED
from determined_llm.config.fields import field_types  # noqa: F401  # MOVED

from determined_llm.batch.writers import to_json  # noqa: F401, I001  # MOVED
from determined_llm.batch.writers import write_rows  # noqa: F401  # MOVED

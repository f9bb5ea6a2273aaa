from determined_llm.utils.secrets import SECRET_KEYS  # noqa: F401, I001  # MOVED
from determined_llm.utils.secrets import secret_in_file  # noqa: F401  # MOVED
from determined_llm.utils.secrets import secret_variable  # noqa: F401  # MOVED

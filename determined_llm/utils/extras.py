from determined_llm.utils.libraries import EXTRAS as EXTRAS  # MOVED
from determined_llm.utils.libraries import require as require  # MOVED

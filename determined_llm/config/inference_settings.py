from determined_llm.config.engines import EngineConfig  # noqa: F401, I001  # MOVED
from determined_llm.config.inference import Evaluation  # noqa: F401  # MOVED
from determined_llm.config.inference import Export  # noqa: F401  # MOVED
from determined_llm.config.inference import Generation  # noqa: F401  # MOVED
from determined_llm.config.inference import Judge  # noqa: F401  # MOVED

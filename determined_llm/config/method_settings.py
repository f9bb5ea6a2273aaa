from determined_llm.config.methods import Distill  # noqa: F401, I001  # MOVED
from determined_llm.config.methods import Divergence  # noqa: F401  # MOVED
from determined_llm.config.methods import Dpo  # noqa: F401  # MOVED
from determined_llm.config.methods import DpoLoss  # noqa: F401  # MOVED
from determined_llm.config.methods import Grpo  # noqa: F401  # MOVED
from determined_llm.config.methods import Kto  # noqa: F401  # MOVED
from determined_llm.config.methods import MethodSettings  # noqa: F401  # MOVED
from determined_llm.config.methods import Reward  # noqa: F401  # MOVED
from determined_llm.config.methods import RewardSource  # noqa: F401  # MOVED

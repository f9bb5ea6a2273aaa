from determined_llm.runtime.experiments import ACTIVE as ACTIVE  # MOVED
from determined_llm.runtime.experiments import BROKEN_OFF as BROKEN_OFF  # MOVED
from determined_llm.runtime.experiments import activate as activate  # MOVED
from determined_llm.runtime.experiments import add_label as add_label  # MOVED
from determined_llm.runtime.experiments import cancel as cancel  # MOVED
from determined_llm.runtime.experiments import continue_ as continue_  # MOVED
from determined_llm.runtime.experiments import labelled as labelled  # MOVED
from determined_llm.runtime.experiments import pause as pause  # MOVED

from determined_llm.runtime.output_store import Output as Output  # MOVED
from determined_llm.runtime.output_store import OutputStore as OutputStore  # MOVED

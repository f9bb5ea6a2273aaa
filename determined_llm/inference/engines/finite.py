from determined_llm.inference.requests import NOT_FINITE as NOT_FINITE  # MOVED
from determined_llm.inference.requests import broken_model as broken_model  # MOVED
from determined_llm.inference.requests import is_broken as is_broken  # MOVED
from determined_llm.inference.requests import refuse_broken as refuse_broken  # MOVED

from determined_llm.runtime.detignore import uploaded_files as uploaded_files  # MOVED
from determined_llm.runtime.master import UPLOAD_LIMIT as UPLOAD_LIMIT  # MOVED
from determined_llm.runtime.master import masters_objection as masters_objection  # MOVED
from determined_llm.runtime.master import submit as submit  # MOVED

from determined_llm.records.places import FileKind as FileKind  # MOVED
from determined_llm.records.places import kind_of_file as kind_of_file  # MOVED
from determined_llm.records.places import refuse_other_file as refuse_other_file  # MOVED
from determined_llm.records.places import stamped as stamped  # MOVED

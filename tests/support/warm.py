"""What the fork server imports once for all test processes."""

import gc
import importlib
import os
import sys

from determined_llm.utils.libraries import quiet_libraries

# transformers would import it, and it starts CUDA, which does not survive a fork.
sys.modules["torchao"] = None
quiet_libraries()
for name in (
    "determined_llm.cli",
    "determined_llm.local.run",
    "determined_llm.tasks.train",
    "determined_llm.tasks.infer",
    "determined_llm.tasks.evaluate",
    "determined_llm.tasks.export",
    "determined_llm.preflight.rehearsal",
    "peft",
    "transformers.models.llama.modeling_llama",
    "determined_llm.training.methods.dpo",
    "determined_llm.training.methods.grpo",
):
    importlib.import_module(name)
# A GPU host may lack these, and some would start CUDA too.
for name in (
    ()
    if os.environ.get("DETLLM_TEST_GPU")
    else (
        "determined_llm.runtime.cluster",
        "deepspeed",
        "optuna",
        "torch.utils.tensorboard",
        "tests.support.scripts",
        "bitsandbytes",
        "determined_llm.parallel.deepspeed",
        "scipy.special",
    )
):
    importlib.import_module(name)
# Its first call is a fifth of a tiny run.
importlib.import_module("transformers.conversion_mapping").get_checkpoint_conversion_mapping(
    "llama"
)
del sys.modules["torchao"]
gc.freeze()  # The Trainer collects garbage at each start, which would walk all these modules.

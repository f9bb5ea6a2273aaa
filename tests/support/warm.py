"""What the fork server imports once for all test processes."""

import gc
import importlib

from determined_llm.utils.console import quiet_libraries

quiet_libraries()
for name in (
    "determined_llm.cli",
    "determined_llm.local.run",
    "determined_llm.runtime.cluster",
    "determined_llm.tasks.train",
    "determined_llm.tasks.infer",
    "determined_llm.tasks.evaluate",
    "determined_llm.tasks.export",
    "determined_llm.preflight.rehearsal",
    "deepspeed",
    "optuna",
    "peft",
    "torch.utils.tensorboard",
    "transformers.models.llama.modeling_llama",
    "tests.support.scripts",
    "bitsandbytes",
    "determined_llm.parallel.deepspeed",
    "determined_llm.parallel.fsdp",
    "determined_llm.training.methods.dpo",
    "determined_llm.training.methods.grpo",
    "scipy.special",
):
    importlib.import_module(name)
gc.freeze()  # The Trainer collects garbage at each start, which would walk all these modules.

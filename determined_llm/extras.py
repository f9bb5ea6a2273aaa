"""Optional libraries, and how to get them."""

import importlib.util

from determined_llm.errors import UserError

EXTRAS = {
    "bitsandbytes": "quantization",
    "deepspeed": "deepspeed",
    "dvc": "dvc",
    "evaluate": "evaluation",
    "lm_eval": "evaluation",
    "torchao": "fp8",
    "trl": "trl",
    "wandb": "wandb",
}
"""Each module's extra."""


def require(module: str, needed_by: str) -> None:
    if importlib.util.find_spec(module) is None:
        package = module.replace("_", "-")
        raise UserError(
            f"{needed_by}: it needs the extra `{EXTRAS[module]}`. Run `pip install {package}`; "
            f"for a cluster, name {package} in requirements.txt."
        )

"""Optional libraries, and how to get them."""

import importlib.metadata
import importlib.util
import shlex

from determined_llm.utils.errors import UserError

EXTRAS = {
    "bitsandbytes": "quantization",
    "deepspeed": "deepspeed",
    "dvc": "dvc",
    "evaluate": "evaluation",
    "lm_eval": "evaluation",
    "sentencepiece": "gguf",
    "torchao": "fp8",
    "wandb": "wandb",
}
"""Each module's extra."""


def require(module: str, needed_by: str) -> None:
    if importlib.util.find_spec(module) is None:
        command = shlex.join(["pip", "install", *_requirements(module)])
        raise UserError(
            f"{needed_by}: it needs the extra `{EXTRAS[module]}`. Run `{command}` here. "
            "A cluster's containers install it from requirements.txt."
        )


def _requirements(module: str) -> list[str]:
    """Not `determined-llm[EXTRA]`, for which pip might look in an index that lacks this package."""
    try:
        listed = importlib.metadata.requires("determined-llm") or []
    except importlib.metadata.PackageNotFoundError:  # A container runs the uploaded files.
        listed = []
    marker = f"; extra == '{EXTRAS[module]}'"
    return [line.removesuffix(marker) for line in listed if line.endswith(marker)] or [module]

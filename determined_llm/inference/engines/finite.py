"""Logits that are not finite are a fault of the model and not of a row, so they end the job."""

from determined_llm.inference.requests import Answer
from determined_llm.utils.errors import UserError

NOT_FINITE = "the model's logits are not finite."
"""What an engine gives as the row's problem. It goes on, since other ranks may be in step."""


def broken_model(problem: str) -> UserError:
    return UserError(
        f"{problem} Its weights are damaged or diverged, or they overflow in this precision. Use "
        "an earlier checkpoint, or set `model.dtype: float32`."
    )


def is_broken(answer: Answer) -> bool:
    return bool(answer.error and answer.error.endswith(NOT_FINITE))


def refuse_broken(answer: Answer) -> None:
    if is_broken(answer):
        raise broken_model(f"Cannot answer {answer.error}")

"""The rewards of sampled answers: the user's functions, our metrics, and JSON schemas."""

import copy
import inspect
import math
import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from determined_llm.config.method_settings import RewardSource
from determined_llm.inference.metrics import row_score
from determined_llm.inference.schemas import follows, read_schema
from determined_llm.utils.errors import UserError, first_line
from determined_llm.utils.own_functions import Exited, load_function


class Rollouts(NamedTuple):
    """One prompt's."""

    row: dict[str, Any]
    """As `data/method_rows.py` stored it."""
    texts: list[str]
    """Whole, with any reasoning."""
    answers: list[str]
    tokens: list[list[int]]
    are_cut: list[bool]
    entropy: float = 0.0
    """The sum over all their tokens."""

    @property
    def where(self) -> str:
        return f"{self.row['where']} of the data ({self.row['turns'][-1]['content']!r:.60})"


class RewardFunction:
    """Any reward but a model."""

    def __init__(self, name: str, source: RewardSource) -> None:
        self._key, self._metric = f"hyperparameters.rewards.{name}", source.metric
        self._score: Callable[[Rollouts, object], object] = self._by_metric
        if source.function:
            self._function = load_function(source.function, f"{self._key}.function")
            self._score = self._by_function
        elif source.json_schema is not None:
            schema = read_schema(source.json_schema, f"{self._key}.json_schema")
            self._score = lambda group, _: [float(follows(schema, text)) for text in group.answers]

    def __call__(self, group: Rollouts, trainer_state: object = None) -> list[float]:
        """NaN stands for None, by which a function leaves an answer to the other rewards."""
        values = self._score(group, trainer_state)
        values = values.tolist() if hasattr(values, "tolist") else values
        if not isinstance(values, Sequence) or len(values) != len(group.texts):
            raise self._failure(group, f"returned {values!r:.80} for {len(group.texts)} answers")
        for value in values:
            if value is not None and not (isinstance(value, numbers.Real) and math.isfinite(value)):
                raise self._failure(group, f"returned {value!r:.40} for an answer")
        return [math.nan if value is None else float(value) for value in values]

    def _failure(self, group: Rollouts, problem: str) -> UserError:
        return UserError(
            f"{self._key}: on {group.where} it {problem}. It must return a finite number, or "
            "None, for each answer."
        )

    def _by_metric(self, group: Rollouts, _: object) -> list[float]:
        if (reference := group.row["reference"]) is None:
            raise UserError(
                f"{self._key}: {group.where} holds no answer to compare with. Add one, or name "
                "its column in `data.columns.completion`."
            )
        return [row_score(str(self._metric), answer, reference) for answer in group.answers]

    def _by_function(self, group: Rollouts, trainer_state: object) -> object:
        row, count = copy.deepcopy(group.row), len(group.texts)
        as_turns = [[{"role": "assistant", "content": text}] for text in group.texts]
        arguments = {name: [value] * count for name, value in row["columns"].items()} | {
            "prompts": [row["turns"] if row["is_chat"] else row["turns"][-1]["content"]] * count,
            "completions": as_turns if row["is_chat"] else list(group.texts),
            "completion_ids": copy.deepcopy(group.tokens),
            "trainer_state": trainer_state,
        }
        parameters = inspect.signature(self._function).parameters
        if not any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
            arguments = {name: value for name, value in arguments.items() if name in parameters}
        try:
            return self._function(**arguments)
        except Exited as error:
            raise Exited(f"{self._key}: on {group.where}, {error}") from None
        except Exception as error:  # It is the user's code.
            problem = f"raised {type(error).__name__}: {first_line(error)}"
            raise self._failure(group, problem) from None


def open_functions(sources: Mapping[str, RewardSource]) -> dict[str, RewardFunction]:
    return {name: RewardFunction(name, each) for name, each in sources.items() if not each.model}


def try_rewards(sources: Mapping[str, RewardSource], row: dict[str, Any] | None) -> Iterator[str]:
    """For `check`: each is called once, on the first row with two made-up answers."""
    for name, function in open_functions(sources).items():
        if row is None:
            yield f"The reward `{name}` was not called, as no row could be read here."
            continue
        texts = [row["reference"] or "42", "I do not know."]
        values = function(Rollouts(row, texts, texts, [[0], [0]], [False, False]))
        shown = (f"{value:g} for {text!r:.40}" for value, text in zip(values, texts, strict=True))
        yield f"On the first row, the reward `{name}` gives {' and '.join(shown)}."

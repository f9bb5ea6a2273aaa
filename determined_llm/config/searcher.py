"""The `searcher` section, and where ASHA's brackets and rungs follow from it."""

import math
from collections.abc import Mapping
from typing import Any, Literal

import pydantic
from pydantic import Field

from determined_llm.config.fields import Section
from determined_llm.utils.errors import near_match, raise_problems

_ASHA_KEYS = {
    "max_trials", "max_concurrent_trials", "time_metric", "max_time", "divisor", "stop_once",
}  # fmt: skip
_COMMON_KEYS = {
    "name", "metric", "smaller_is_better", "source_trial_id", "source_checkpoint_uuid",
    "max_length",
}  # fmt: skip
_OWN_KEYS = {
    "single": set(),
    "random": {"max_trials", "max_concurrent_trials"},
    "grid": {"max_concurrent_trials"},
    "async_halving": _ASHA_KEYS | {"num_rungs"},
    "adaptive_asha": _ASHA_KEYS | {"mode", "max_rungs", "bracket_rungs"},
}
TIME_METRICS = ("batches", "epochs", "epoch", "tokens")


class Searcher(Section):
    name: Literal["single", "random", "grid", "async_halving", "adaptive_asha"] = "single"
    metric: str | None = None
    smaller_is_better: bool = True
    max_trials: int | None = Field(default=None, ge=1)
    max_concurrent_trials: int = Field(default=16, ge=0)
    time_metric: str | None = None
    max_time: int | None = Field(default=None, ge=1)
    divisor: float = Field(default=4, gt=1)
    num_rungs: int | None = Field(default=None, ge=1)
    max_rungs: int = Field(default=5, ge=1)
    bracket_rungs: list[pydantic.PositiveInt] = Field(default_factory=list)
    mode: Literal["aggressive", "standard", "conservative"] = "standard"
    source_trial_id: int | None = None
    source_checkpoint_uuid: str | None = None
    # Determined 0.38 accepts these two, and does not act on them.
    max_length: Any = None
    stop_once: bool | None = None

    @classmethod
    def parse(cls, section: Mapping[str, Any]) -> "Searcher":
        """Checks the form, as Determined's schema does."""
        given = {key: value for key, value in section.items() if value is not None}
        name = str(given.get("name", "single"))
        known = _COMMON_KEYS | _OWN_KEYS.get(name, set(cls.model_fields))
        problems = [
            f"searcher.{key}: {name} has no such key.{near_match(str(key), known)}"
            for key in given
            if key not in known
        ]
        try:
            searcher = cls.model_validate({key: given[key] for key in given.keys() & known})
        except pydantic.ValidationError as error:
            problems += [
                f"searcher.{e['loc'][0]}: {e['msg']}, got {e['input']!r}." for e in error.errors()
            ]
        raise_problems(problems)
        return searcher

    def check_complete(self) -> None:
        """Checks what running needs, beyond the form."""
        needed = _OWN_KEYS[self.name] & {"max_trials", "time_metric", "max_time", "num_rungs"}
        problems = [
            f"searcher.{key}: {self.name} needs it. Add it."
            for key in sorted(needed | ({"metric"} if self.is_search else set()))
            if getattr(self, key) is None
        ]
        if self.time_metric not in (None, *TIME_METRICS):
            problems.append("searcher.time_metric: expected batches, epochs or tokens.")
        raise_problems(problems)

    @property
    def is_search(self) -> bool:
        return self.name != "single"

    def loss(self, value: float) -> float:
        """The metric, turned so that smaller is better."""
        return value if self.smaller_is_better else -value

    def rung_counts(self) -> list[int]:
        """How many rungs each bracket has, most first. Empty if trials are never stopped."""
        if self.max_time is None or self.max_trials is None:
            return []
        if self.num_rungs or self.bracket_rungs:
            return [self.num_rungs] if self.num_rungs else sorted(self.bracket_rungs, reverse=True)
        room = min(self.max_time, self.max_trials)
        most = min(self.max_rungs, int(math.log(room) / math.log(self.divisor)) + 1)
        fewest = {"aggressive": most, "standard": (most - 1) // 2 + 1, "conservative": 1}[self.mode]
        return list(range(most, fewest - 1, -1))

    def rungs(self, count: int) -> list[int]:
        """The times at which a bracket of `count` rungs judges its trials."""
        assert self.max_time is not None
        return [
            max(int(self.max_time / self.divisor**power), 1) for power in reversed(range(count))
        ]

    def trial_brackets(self) -> list[int]:
        """Each trial's bracket, as an index into `rung_counts()`. The brackets take turns."""
        assert self.max_trials is not None
        weights = [self.divisor ** (count - 1) / count for count in self.rung_counts()]
        sizes = [max(int(weight / sum(weights) * self.max_trials), 1) for weight in weights]
        sizes[0] += max(self.max_trials - sum(sizes), 0)
        return [
            index for turn in range(max(sizes)) for index, size in enumerate(sizes) if turn < size
        ]

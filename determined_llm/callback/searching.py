"""What a trial owes its searcher: validations on the rungs, each with a time and a finite score.

A rung is a point in training at which ASHA compares the trials and stops the worse ones. Its time
is counted in the searcher's unit: batches, epochs or tokens.
"""

import math
from collections.abc import Callable

from transformers import TrainerState, TrainingArguments

from determined_llm.config.search import Searcher
from determined_llm.records.run_folder import WORST_SCORE, Metrics
from determined_llm.utils.errors import UserError, near_match

_TOKEN_SLACK = 0.05


class RungTracker:
    """Follows one trial of a search along its rungs.

    Args:
        searcher: The experiment's searcher. `UserError` is raised if it lacks a needed setting.
        total_tokens: Returns the tokens trained on so far. It may need all ranks to call it.
    """

    def __init__(self, searcher: Searcher, total_tokens: Callable[[], int]) -> None:
        searcher.check_complete()
        self._searcher = searcher
        self._total_tokens = total_tokens
        counts = searcher.rung_counts()
        self._rungs_ahead = searcher.rungs(max(counts)) if counts else []

    def check_length(self, args: TrainingArguments, steps: int, planned_tokens: int | None) -> None:
        """Raise `UserError` unless training lasts the searcher's `max_time`.

        The rungs are shares of `max_time`, so it must be the length that the schedule has. `steps`
        and `planned_tokens` are the run's length. Tokens may differ by 5%, or be unknown.
        """
        unit = self._searcher.time_metric
        max_time = self._searcher.max_time
        if max_time is None:
            return
        if unit == "batches":
            length = f"{steps} batches"
            fits = steps == max_time
        elif unit == "tokens":
            if planned_tokens is None:
                return
            length = f"{planned_tokens} tokens"
            fits = math.isclose(planned_tokens, max_time, rel_tol=_TOKEN_SLACK)
        elif args.max_steps > 0:  # The searcher counts epochs, and training does not.
            length = f"{args.max_steps} batches"
            fits = False
        else:
            length = f"{args.num_train_epochs} epochs"
            fits = args.num_train_epochs == max_time
        if not fits:
            raise UserError(
                f"searcher.max_time: it is {max_time} {unit}, and training lasts {length}. Make "
                "them agree; count in epochs or tokens if the batch size is searched."
            )

    def _time(self, state: TrainerState) -> float:
        """Return how far training has come, in the searcher's unit. All ranks must call it."""
        if self._searcher.time_metric == "tokens":
            return self._total_tokens()
        return float(state.global_step if self._searcher.time_metric == "batches" else state.epoch)

    def reaches_rung(self, state: TrainerState) -> bool:
        """Say whether training has reached a rung since the last call. All ranks must call it."""
        if not self._rungs_ahead:
            return False
        time = self._time(state)
        count_before = len(self._rungs_ahead)
        self._rungs_ahead = [rung for rung in self._rungs_ahead if rung > time]
        return len(self._rungs_ahead) < count_before

    def complete(
        self, validation: Metrics, state: TrainerState, last: bool, diverged: bool
    ) -> None:
        """Give `validation`, in place, a finite score and its time. All ranks must call it.

        A missing or infinite value would fail the whole experiment. A trial that has `diverged`
        gets the worst score. Its time, like that of the `last` validation, is at least `max_time`.

        Raises:
            UserError: The validation does not hold the searcher's metric.
        """
        searcher = self._searcher
        assert searcher.metric is not None
        if diverged:
            validation[searcher.metric] = searcher.loss(WORST_SCORE)
        elif searcher.metric not in validation:
            hint = near_match(searcher.metric, validation) or f" They hold {', '.join(validation)}."
            raise UserError(f"searcher.metric: validations do not hold {searcher.metric!r}.{hint}")
        score = validation[searcher.metric]
        validation[searcher.metric] = max(-WORST_SCORE, min(score, WORST_SCORE))
        if searcher.time_metric and searcher.max_time:
            # ASHA replaces only the trials that it stops, and its top rung stops every one.
            least = searcher.max_time if last or diverged else 0
            validation[searcher.time_metric] = max(self._time(state), least)

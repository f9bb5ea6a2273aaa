"""Makes a trial of a hyperparameter search report the validations that the searcher needs.

A rung is a point in training at which ASHA (asynchronous successive halving) compares the trials
and stops the worse ones. A trial must validate at each rung, and report a finite score and a
"time". Time means training progress in the searcher's `time_metric`: batches, epochs or tokens.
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
        """Raise `UserError` unless the length of training equals the searcher's `max_time`.

        The rungs are fractions of `max_time`, so the learning-rate schedule must have that length.
        `steps` and `planned_tokens` are the run's total steps and tokens. A length in tokens may be
        off by 5%, and is not checked if `planned_tokens` is None.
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
        """Fill in the searcher's metric and time in `validation`, in place.

        The metric is clamped to a finite range, because a missing or infinite value would fail the
        whole experiment. If the trial has `diverged`, the metric is set to the worst score. If it
        has diverged or this is its `last` validation, the time is at least `max_time`.

        All ranks must call it. It raises `UserError` if the trial has not diverged and `validation`
        lacks the searcher's metric.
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
            # Report an ending trial at the top rung, where ASHA stops every trial. ASHA starts a
            # replacement only for a trial that it has stopped itself.
            least = searcher.max_time if last or diverged else 0
            validation[searcher.time_metric] = max(self._time(state), least)

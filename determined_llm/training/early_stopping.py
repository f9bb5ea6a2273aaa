"""Early stopping, with its state saved in each checkpoint so that it survives a resume."""

from collections.abc import Mapping
from pathlib import Path

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from determined_llm.config.training import EarlyStopping
from determined_llm.records.run_folder import STOPPING_FILE
from determined_llm.storage import files
from determined_llm.utils.console import log


class Patience(TrainerCallback):
    """Stops training after `patience` validations in a row without an improvement.

    A validation improves if it beats the best value so far by more than `threshold`.
    """

    def __init__(self, settings: EarlyStopping, resumed_from: Path | None) -> None:
        """`resumed_from` is a checkpoint into which `save` has written, or None to start anew."""
        self._settings = settings
        self._best: float | None = None  # Negated if smaller is better.
        self._waited = 0
        if resumed_from:
            self._best, self._waited = files.read_json(resumed_from / STOPPING_FILE)

    def save(self, checkpoint: Path) -> None:
        """Write into a checkpoint the best value so far, and the count of validations since."""
        files.write_json(checkpoint / STOPPING_FILE, [self._best, self._waited])

    def on_evaluate(
        self,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        metrics: Mapping[str, float],
        **_: object,
    ) -> None:
        """Update the best value or the wait count, and stop training once patience runs out.

        A validation is ignored if it precedes the first step or lacks `metric_for_best_model`.
        """
        name = f"eval_{args.metric_for_best_model.removeprefix('eval_')}"
        if name not in metrics or not state.global_step:
            return
        value = metrics[name] if args.greater_is_better else -metrics[name]
        self._waited += 1
        if self._best is None or value > self._best + self._settings.threshold:
            self._best = value
            self._waited = 0
        if self._waited >= self._settings.patience:
            control.should_training_stop = True
            log.info("Stopping early: %d validations brought no better %s.", self._waited, name)

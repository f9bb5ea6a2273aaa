"""Ends training once validation stops improving. Its memory is part of each checkpoint."""

from collections.abc import Mapping
from pathlib import Path

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from determined_llm.config.job import EarlyStopping
from determined_llm.records.run_folder import STOPPING_FILE
from determined_llm.storage import files
from determined_llm.utils.console import log


class Patience(TrainerCallback):
    def __init__(self, settings: EarlyStopping, resumed_from: Path | None) -> None:
        self._settings = settings
        self._best: float | None
        self._waited: int
        self._best, self._waited = (
            files.read_json(resumed_from / STOPPING_FILE) if resumed_from else (None, 0)
        )

    def save(self, checkpoint: Path) -> None:
        files.write_json(checkpoint / STOPPING_FILE, [self._best, self._waited])

    def on_evaluate(
        self,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        metrics: Mapping[str, float],
        **_: object,
    ) -> None:
        name = f"eval_{args.metric_for_best_model.removeprefix('eval_')}"
        if name not in metrics or not state.global_step:
            return
        value = metrics[name] if args.greater_is_better else -metrics[name]
        self._waited += 1
        if self._best is None or value > self._best + self._settings.threshold:
            self._best, self._waited = value, 0
        if self._waited >= self._settings.patience:
            control.should_training_stop = True
            log.info("Stopping early: %d validations brought no better %s.", self._waited, name)

"""Mirrors a trial's metrics to one Weights & Biases run, however often the trial is resumed."""

import contextlib
import re
from collections.abc import Iterator

from determined_llm.callback.metrics import Mirror
from determined_llm.config.job import Job
from determined_llm.records.run_folder import Metrics
from determined_llm.runtime.trial import Trial
from determined_llm.storage import files
from determined_llm.utils import outages
from determined_llm.utils.errors import Outage, first_line

# Its client retries by itself for 90 seconds, and then tells the cause only as text.
_OUTAGE = re.compile(r"while retrying|deadline exceeded|timed out|(HTTP|error) (429|5\d\d)", re.I)


@contextlib.contextmanager
def mirroring(job: Job, trial: Trial) -> Iterator[Mirror | None]:
    if not (job.wandb_names and trial.ranks.is_chief):
        yield None
        return
    import wandb

    try:
        run = wandb.init(
            id=trial.lasting_id(),
            resume="allow",
            project=job.wandb_names["project"],
            name=job.wandb_names["name"] or trial.config.get("name"),
            config=trial.hparams,
            dir=trial.workdir,
        )
    except wandb.Error as error:
        problem = f"hyperparameters.training.report_to: W&B did not start: {first_line(error)}"
        if _OUTAGE.search(str(error)):
            raise Outage(
                f"{problem} It is busy or away. Run again once it is back, or set "
                "WANDB_MODE=offline."
            ) from None
        raise outages.explain(error, problem, "Set WANDB_API_KEY, or WANDB_MODE=offline.") from None
    # Steps after the last checkpoint run again after a kill. Offline, no server knows of them.
    note = trial.workdir / "wandb" / "next_step.json"
    next_step = max(run.step, files.read_json(note) if note.exists() else 0)

    def mirror(step: int, reports: dict[str, Metrics]) -> None:
        if step >= next_step:
            row = {
                f"{group}/{k}": v for group, values in reports.items() for k, v in values.items()
            }
            if run.offline:
                files.write_json(note, step + 1)
            run.log(row, step=step, commit=True)

    try:
        yield mirror
    finally:
        run.finish()

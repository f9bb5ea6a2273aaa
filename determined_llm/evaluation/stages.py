"""Runs the stages of an evaluation so that each can pause and resume.

A stage is one pass of a model over numbered rows, where a row is one unit of work. The stages are
`windows` for perplexity, `answers` for generation, `grades_...` for a judge model, and one for each
kind of lm-eval request. Each stage has a ledger, which stores the rows as they finish and finally
merges them into the file `STAGE.jsonl`.
"""

from collections.abc import Callable
from typing import Any, TypeVar

from determined_llm.batch.ledger import Ledger
from determined_llm.batch.sharing import Work, by_chief, map_rows
from determined_llm.inference.ledgers import ledger_for, sharing_for
from determined_llm.inference.model import InferenceModel
from determined_llm.runtime.output_store import OutputStore
from determined_llm.utils.console import log

T = TypeVar("T")


class StageRunner:
    """Runs the stages of the evaluation of `model`, and keeps their files in `store`.

    `prefix` goes before each file's name, so that two models can share a folder. `rows_before` is
    the number of rows that the job has run for an earlier model.
    """

    def __init__(
        self, model: InferenceModel, store: OutputStore, *, prefix: str = "", rows_before: int = 0
    ) -> None:
        self.model = model
        self.store = store
        self.prefix = prefix
        self.rows_done = rows_before
        """The number of rows in all finished stages, which is the step for reporting metrics."""

    def file_name(self, stage: str) -> str:
        """Return the name of the stage's result in `store`."""
        return f"{self.prefix}{stage}.jsonl"

    def complete(self, stage: str, identity: dict[str, Any], total: int, work: Work) -> list[Any]:
        """Run or resume a stage of `total` rows, and return each row's output.

        All ranks must call it. `work(wanted)` must yield lists of results for the row indices for
        which `wanted(index)` is true. `identity` holds everything that the outputs depend on, apart
        from the model and `total`. It is compared with the stored identity on a resume.
        """
        return self.fill(self.begin(stage, identity, total), total, work)

    def begin(
        self,
        stage: str,
        identity: dict[str, Any],
        total: int,
        *,
        judge: InferenceModel | None = None,
    ) -> Ledger:
        """Log the start of a stage, and return its ledger to pass to `fill`.

        Use `begin` and `fill` instead of `complete` if you need the ledger itself. Pass `judge` if
        a judge model, and not `self.model`, computes the rows.
        """
        title = "perplexity" if stage == "windows" else stage.replace("_", " ")
        log.info("Scoring %s: %s.", self.model.settings.name, title)
        job = identity | {"model": self.model.identity(), "rows": total}
        return ledger_for(judge or self.model, self.store, self.file_name(stage), job)

    def fill(
        self, ledger: Ledger, total: int, work: Work, *, judge: InferenceModel | None = None
    ) -> list[Any]:
        """Compute the rows that `ledger` lacks, and return the outputs of all `total` rows.

        All ranks must call it, with the same `judge` that was passed to `begin`.
        """
        sharing = sharing_for(judge or self.model)
        map_rows(self.model.trial, ledger, total, work, sharing=sharing, rows_before=self.rows_done)
        self.rows_done += total
        return self.by_chief(ledger.results)

    def by_chief(self, call: Callable[[], T]) -> T:
        """Run `call` on rank 0 alone, and return its value on all ranks, which must all call it."""
        return by_chief(self.model.trial, call)

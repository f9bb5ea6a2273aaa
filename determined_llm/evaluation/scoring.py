"""The stages of one model's evaluation. Each keeps its rows in a ledger of its own."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from determined_llm.config.inference_conflicts import PERPLEXITY_KEYS, TEMPLATE_KEYS
from determined_llm.config.inference_settings import Judge
from determined_llm.data.reading.prompts import SavedPrompt
from determined_llm.data.reading.sources import format_of, open_source
from determined_llm.data.tokens.digests import digest_of, source_identity
from determined_llm.evaluation import judge as judging
from determined_llm.evaluation import overlap, perplexity
from determined_llm.evaluation.breakdowns import Scored
from determined_llm.evaluation.intervals import SHARE, UNBOUNDED, Bounds, jackknife, mean_of
from determined_llm.evaluation.metrics import Metrics
from determined_llm.inference import answering, outputs
from determined_llm.inference.cases import Case
from determined_llm.inference.formats import write_rows
from determined_llm.inference.inputs import Input, describe_documents
from determined_llm.inference.ledger import Batches, Ledger, refuse_other_subject
from determined_llm.inference.model import InferenceModel
from determined_llm.inference.requests import Answer, Request
from determined_llm.inference.served_ledger import ledger_for
from determined_llm.inference.sharding import Sharding, Work
from determined_llm.models.configs import fitting_length
from determined_llm.plan import make_plan
from determined_llm.rendering.example import Example
from determined_llm.runtime.storage import OutputStore
from determined_llm.utils.console import log
from determined_llm.utils.errors import UserError

_KEPT = (
    "answer", "reference", "error", "cut", "tool_calls", "reasoning", "probabilities", "logprob",
    "rewards",
)  # fmt: skip


class Scoring:
    def __init__(
        self, model: InferenceModel, store: OutputStore, prefix: str, rows_before: int
    ) -> None:
        self._model, self._store, self._prefix = model, store, prefix
        self._job, self._settings = model.job, model.job.evaluation
        self._is_chief, self.sharding = model.trial.ranks.is_chief, Sharding.of(model, rows_before)
        self.scored = Scored()
        self.answers: list[dict[str, Any]] = []
        self.prompts: list[object] = []
        self.trained_rows: list[str] = []
        """The places of the input's rows that the model was trained on."""

    def run(self, metrics: Metrics) -> None:
        needs_rows = self._settings.needs_answers or self._model.gives_scores
        questions = self._open_questions(metrics) if needs_rows else None
        needs_windows = self._job.scores_perplexity and not self._model.gives_scores
        stages = {"answers": needs_rows, "windows": needs_windows}
        self._refuse_other_evaluation([name for name, is_run in stages.items() if not is_run])
        if needs_windows:
            self._perplexity()
        if questions:
            self._on_answers(metrics, *questions)
        if self._is_chief and self._job.input and not self._model.is_served:
            self._compare_with_training()
        if self._settings.lm_eval:
            from determined_llm.evaluation import harness

            tasks, limit = self._settings.lm_eval, self._settings.rows
            metric = self._model.trial.searcher.metric
            lacking = None if metric in ("none", *self.scored.values()) else metric
            self.scored.add(harness.score(self._model, tasks, limit, self._complete, lacking))

    def _refuse_other_evaluation(self, unused_stages: list[str]) -> None:
        """Its rows would stay beside the new scores. The stages that run compare for themselves."""
        names = [f"{self._prefix}{stage}.jsonl" for stage in unused_stages]
        left = self.sharding.by_chief(lambda: list(filter(self._store.has, names)))
        if not left:
            return
        subject: dict[str, Any] = {"model": self._model.identity()}
        if self._job.input:
            opened = open_source(self._job.input, "hyperparameters.input", "test")
            subject["input"] = source_identity(opened)
        for name in left:
            refuse_other_subject(self._store, name, subject)

    def _ledger(
        self, stage: str, identity: dict[str, Any], total: int, judge: InferenceModel | None = None
    ) -> Ledger:
        identity = identity | {"model": self._model.identity(), "rows": total}
        what = "perplexity" if stage == "windows" else stage.replace("_", " ")
        log.info("Scoring %s: %s.", self._model.settings.name, what)
        return ledger_for(
            judge or self._model, self._store, f"{self._prefix}{stage}.jsonl", identity
        )

    def _complete(self, stage: str, identity: dict[str, Any], total: int, work: Work) -> list[Any]:
        self.sharding.complete(ledger := self._ledger(stage, identity, total), total, work)
        return self.sharding.by_chief(ledger.results)

    def _perplexity(self) -> None:
        assert self._job.input is not None
        model, tokenizer = self._model, self._model.spec.tokenizer
        size = fitting_length("evaluation.window", self._settings.window, model.spec.config)
        stride = self._settings.stride or size
        if stride > size:
            raise UserError(
                f"hyperparameters.evaluation.stride: {stride} would skip text between windows of "
                f"{size}. Use {size} or less."
            )
        documents = perplexity.Documents(
            self._job.input, tokenizer, self._settings.rows, self._job.generation
        )

        def windows() -> Iterator[Example]:
            return (w for document in documents for w in perplexity.windows(document, size, stride))

        def work(wanted: Callable[[int], bool]) -> Batches:
            mine = (item for item in enumerate(windows()) if wanted(item[0]))
            return perplexity.score(model.weights, tokenizer, mine)

        if next(documents.opened.whole_texts(), None) is not None:
            self._refuse_settings_for_rows()
        if not self._settings.needs_answers:  # Else the questions have been described.
            log.info(
                "%s", describe_documents(documents.opened, documents.layouts(), self._settings.rows)
            )
        total = sum(1 for _ in windows())
        if not total:
            raise UserError(
                f"{self._job.input.path} has no text or reply to score. Check its columns."
            )
        identity = {"input": source_identity(documents.opened), "window": size, "stride": stride}
        identity |= self._job.generation.model_dump(include=PERPLEXITY_KEYS, exclude_defaults=True)
        results = self._complete("windows", identity, total, work)
        scores = jackknife(lambda rows: perplexity.summarize([results[n] for n in rows]), total)
        tokens = scores.pop("tokens").value
        for name, score in scores.items():
            scores[name] = score.within(Bounds(1 if name == "perplexity" else 0, math.inf))
        self.scored.add(Scored(scores, {"tokens": tokens}))

    def _refuse_settings_for_rows(self) -> None:
        if self._settings.rows:
            raise UserError("hyperparameters.evaluation.rows: a text file has none. Remove it.")
        of_chats = self._job.generation.model_fields_set & {"system", *TEMPLATE_KEYS}
        if of_chats and not (self._settings.needs_answers or self._settings.lm_eval):
            raise UserError(
                f"hyperparameters.generation.{min(of_chats)}: a text file is no chat. Remove it."
            )

    def _open_questions(self, metrics: Metrics) -> tuple[Input, list[Request]]:
        """A reference that is missing, or that a metric cannot read, is refused before scoring."""
        rows = answering.open_input(self._model)
        reading = rows.survey(self._settings.rows)
        answering.describe(self._model, reading)
        reading.check(needs_answers=metrics.needs_references)
        asked = list(itertools.islice(rows.requests(lambda _: True), reading.rows))
        if self._model.gives_scores and (
            lone := next((r for r in asked if not (r.rejected or r.problem)), None)
        ):
            raise UserError(
                f"{rows.opened.source.path}, {lone.where}: a reward model is scored on pairs. Add "
                "`chosen` and `rejected`, or use `infer` to score single replies."
            )
        metrics.check_references([rows.case_of(request) for request in asked])
        return rows, asked

    def _on_answers(self, metrics: Metrics, rows: Input, asked: list[Request]) -> None:
        total, work = len(asked), answering.answering(self._model, rows, _stored_answer)
        ledger = self._ledger("answers", answering.identity(self._model, rows), total)
        self.sharding.by_chief(lambda: self._refuse_to_lose_table(rows))
        self.sharding.complete(ledger, total, work)
        stored = self.sharding.by_chief(ledger.results)
        if _lacks_marks(stored, asked):
            log.info("An earlier release did not note cuts or calls, so the rows are asked again.")
            self.sharding.by_chief(ledger.discard)
            self.sharding.complete(ledger, total, work)
            stored = self.sharding.by_chief(ledger.results)
        results = [_result_in(row, request) for row, request in zip(stored, asked, strict=True)]
        cases = [_answered(rows.case_of(request), results[request.number]) for request in asked]
        self.scored.counts |= {"rows": total, "errors": self._count_failures(results, ledger)}
        if self._model.gives_scores:
            margins = [np.subtract(*row.get("rewards", (0, 0))).item() for row in results]
            scored = Scored(
                {
                    "accuracy": mean_of([float(m > 0) for m in margins]),
                    "margin": mean_of(margins, UNBOUNDED),
                }
            )
        else:
            if all("cut" in row for row in results):  # An earlier release did not note it.
                self.scored.counts["cut"] = sum(case.is_cut for case in cases)
            self._tell_of_lost_marks(cases)
            saved = (
                SavedPrompt()
                if self._model.is_served
                else SavedPrompt.of(self._model.spec.tokenizer)
            )
            metrics.labels = asked[0].choices or saved.labels or ()
            scored = metrics.score_cases(cases)
        if judge := self._settings.judge:
            scored.add(self._judged(judge, asked, cases, results))
        self.scored.add(scored)
        self.prompts = [request.prompt for request in asked]
        self.answers = list(_saved_answers(asked, results, scored))
        self.sharding.by_chief(lambda: self._save(ledger, rows))

    def _table_name(self, rows: Input) -> str | None:
        """Those who give a table get the answers as one too."""
        is_table = any(format_of(path) in ("csv", "tsv") for path in rows.opened.paths)
        return f"{self._prefix}answers.csv" if is_table else None

    def _refuse_to_lose_table(self, rows: Input) -> None:
        name, has_begun = (
            self._table_name(rows),
            self._store.has(f"{self._prefix}answers.jsonl.parts"),
        )
        if name and self._store.has(name) and not has_begun:
            raise UserError(f"{self._store.where}/{name} exists, and would be lost. Move it away.")

    def _save(self, ledger: Ledger, rows: Input) -> None:
        ledger.rewrite(self.answers)
        if name := self._table_name(rows):
            with self._store.writing(name) as path:
                write_rows(path, self.answers)

    def _compare_with_training(self) -> None:
        found = overlap.find_in_input(self._model)
        self.trained_rows = found.places
        self.scored.counts |= found.counts()
        found.tell(str(self._model.settings.name))

    def _count_failures(self, results: list[dict[str, Any]], ledger: Ledger) -> int:
        errors = [row["error"] for row in results if row["error"]]
        if len(errors) == len(results):
            self.sharding.by_chief(ledger.discard)  # So that the same command asks them again.
            raise UserError(f"Every row failed, so there is no score. The first: {errors[0]}")
        if errors and self._is_chief:
            share = f"{len(errors):,} of {len(results):,} rows"
            log.warning("%s failed, and have no answer to score. The first: %s", share, errors[0])
        if (cut := sum(map(_is_cut_in_reasoning, results))) and self._is_chief:
            log.warning(
                "In %d rows the reasoning left no room for an answer, so they count as errors. "
                "Raise `generation.max_new_tokens`.",
                cut,
            )
        return len(errors) + cut

    def _tell_of_lost_marks(self, cases: list[Case]) -> None:
        if not self._is_chief:
            return
        answered = [case for case in cases if case.answer is not None]
        if cut := sum(case.is_cut for case in answered):
            log.warning(
                "%d answer(s) ran out of tokens, and earn nothing from a number that they end on. "
                "Raise `generation.max_new_tokens`.",
                cut,
            )
        if wrong := [case for case in answered if case.has_wrong_calls]:
            log.warning(
                "%d answer(s) differ from their reference in tool calls, and score 0. First: %s.",
                len(wrong),
                wrong[0].where,
            )

    def _judged(
        self, judge: Judge, asked: list[Request], cases: list[Case], results: list[dict[str, Any]]
    ) -> Scored:
        """A row that the judge fails on scores 0, and gains `judge_error` in `results`."""
        self._model.release()
        job = judging.job_of(judge)
        model = InferenceModel(
            make_plan(job, self._model.plan.hardware), self._model.trial, job.base_model
        )

        requests = [judging.request_for(job, judge.rubric, r, cases[r.number]) for r in asked]

        def work(wanted: Callable[[int], bool]) -> Batches:
            mine = (request for request in requests if wanted(request.number))
            yield from answering.recorded(model.open_engine().answers(mine), judging.grade_in)

        # In its name, so that another rubric needs no other folder.
        case = digest_of([model.identity(), [repr(request.prompt) for request in requests]])
        ledger = self._ledger(f"grades_{case[:8]}", {"case": case}, len(asked), model)
        sharding = Sharding.of(model, self.sharding.rows_before)
        sharding.complete(ledger, len(asked), work)
        grades, self.sharding.rows_before = sharding.by_chief(ledger.results), sharding.rows_before
        failures = []
        for grade, request, row in zip(grades, requests, results, strict=True):
            if request.problem:
                grade["grade"] = 0.0  # An earlier release graded answers with wrong calls.
            elif "error" in grade:
                row["judge_error"] = grade["error"]
                failures.append(grade["error"])
        if failures and len(failures) == sum(not request.problem for request in requests):
            sharding.by_chief(ledger.discard)  # So that the same command asks it again.
            raise UserError(f"hyperparameters.evaluation.judge: it graded no row: {failures[0]}")
        if failures and self._is_chief:
            log.warning(
                "The judge failed on %d rows, which count as 0. The first: %s",
                len(failures),
                failures[0],
            )
        return Scored(
            {"judge": mean_of([grade.get("grade", 0.0) for grade in grades], SHARE)},
            {"judge_errors": len(failures)},
        )


def _stored_answer(answer: Answer) -> dict[str, Any]:
    text = None if answer.error or answer.scores else answer.text
    optional = {
        "cut": answer.is_cut,
        "tool_calls": answer.tool_calls or None,
        "reasoning": answer.reasoning,
        "probabilities": answer.probabilities,
        "logprob": answer.logprob,
        "rewards": answer.scores,
    }
    row = {"answer": text, "reference": answer.request.reference, "error": answer.error}
    return row | {name: value for name, value in optional.items() if value is not None}


def _lacks_marks(stored: list[dict[str, Any]], asked: list[Request]) -> bool:
    """Whether a score could depend on a cut or a call that was not noted with its answer."""
    for row, request in zip(stored, asked, strict=True):
        has_number = any(character.isdigit() for character in row["answer"] or "")
        if "cut" not in row and request.reference and has_number:
            return True
        if "cut" not in row and request.reference_calls:
            return True
    return False


def _result_in(stored: dict[str, Any], request: Request) -> dict[str, Any]:
    """In a row without `cut`, which an earlier release stored, `tool_calls` is the input's."""
    result = {name: value for name, value in stored.items() if name in _KEPT}
    if "cut" not in result:
        result.pop("tool_calls", None)
    result["reference"] = request.reference
    if request.reference_calls:
        result["reference_calls"] = request.reference_calls
    return result


def _is_cut_in_reasoning(result: dict[str, Any]) -> bool:
    return bool(result.get("cut") and result.get("reasoning") and not result["answer"])


def _answered(case: Case, result: dict[str, Any]) -> Case:
    # Parts that an earlier release stored hold an empty answer for a failure.
    has_failed = result["error"] or _is_cut_in_reasoning(result)
    return dataclasses.replace(
        case,
        answer=None if has_failed else result["answer"],
        calls=result.get("tool_calls"),
        is_cut=bool(result.get("cut")),
    )


def _saved_answers(
    asked: list[Request], results: list[dict[str, Any]], scored: Scored
) -> Iterator[dict[str, Any]]:
    """`answer` is the first release's name for `completion`."""
    by_row = {name: score.by_row for name, score in scored.scores.items() if score.by_row}
    for request, row in zip(asked, results, strict=True):
        scores = {name: values[request.number] for name, values in by_row.items()}
        own = {"row": request.number + 1, "completion": row["answer"], **row}
        own |= {"score": next(iter(scores.values()), None), "scores": scores}
        reserved = dict.fromkeys(_KEPT) | own  # An input's field must never be read back as ours.
        saved = outputs.beside(request.fields, reserved)
        yield {"row": own["row"]} | {
            k: v for k, v in saved.items() if k in own or k not in reserved
        }

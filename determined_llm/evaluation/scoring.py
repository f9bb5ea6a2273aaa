"""One model's evaluation: perplexity, answers and their metrics, a judge, overlap and lm-eval.

All ranks run it together. The chief is rank 0, which alone writes files and warnings.

A "stage" is one resumable pass over the data, and its "ledger" stores the rows (examples) that are
finished. "Overlap" is the check for test rows that the model was trained on. A "cut" answer is one
that was truncated at the token limit.
"""

import functools
import itertools
import statistics
from typing import Any

from determined_llm.batch.ledger import Ledger, refuse_other_subject
from determined_llm.batch.writers import write_rows
from determined_llm.data.reading.formats import format_of
from determined_llm.data.reading.prompts import SavedPrompt
from determined_llm.data.reading.sources import open_source
from determined_llm.data.tokens.digests import source_identity
from determined_llm.evaluation import answer_rows, judge, overlap, perplexity
from determined_llm.evaluation.answer_rows import AnswerRow
from determined_llm.evaluation.cases import Case
from determined_llm.evaluation.intervals import UNBOUNDED, Scored, mean_of, mean_over_rows
from determined_llm.evaluation.metrics import MetricSet
from determined_llm.evaluation.stages import StageRunner
from determined_llm.inference.agents.answers import nothing_to_score
from determined_llm.inference.answering import answering, describe, identity, open_input
from determined_llm.inference.inputs import Input
from determined_llm.inference.requests import Request
from determined_llm.utils.console import log
from determined_llm.utils.errors import UserError


class Scoring:
    """Scores the model of `stages` as its job asks. Call `run`, and then read the attributes."""

    def __init__(self, stages: StageRunner) -> None:
        self._stages = stages
        self._model = stages.model
        self._store = stages.store
        self._job = stages.model.job
        self._settings = stages.model.job.evaluation
        self._is_chief = stages.model.trial.ranks.is_chief
        self.scored = Scored()
        """All scores, counts and tables. Only rank 0 is sure to have overlap's and lm-eval's."""
        self.answers: list[dict[str, Any]] = []
        """The rows of `answers.jsonl`, in input order. There are none if nothing is generated."""
        self.prompts: list[object] = []
        """The prompt of each of `answers`."""
        self.trained_rows: list[str] = []
        """The location of each input row that the model was trained on, such as `line 4`."""
        self.kept_files: list[str] = []
        """The files of skipped stages that an earlier evaluation left, for this model and input."""

    def run(self, metrics: MetricSet) -> None:
        """Run each stage that the job needs, or resume it. All ranks must call it."""
        model = self._model
        needs_answers = self._job.generates or model.is_reward_model
        needs_windows = self._job.scores_perplexity and not model.is_reward_model
        # The questions are read first, so that a bad reference is refused before any long work.
        questions = self._read_questions(metrics) if needs_answers else None
        if not needs_answers:
            self._refuse_leftovers_of("answers")
        if needs_windows:
            asked = questions[1] if questions else []
            row_errors = {request.problem for request in asked if request.problem}
            self.scored.add(perplexity.score_input(self._stages, row_errors))
        else:
            self._refuse_leftovers_of("windows")
        if questions:
            source, requests = questions
            self._score_answers(metrics, source, requests)
        if self._is_chief and self._job.input and not model.is_served:
            self._compare_with_training()
        if self._settings.lm_eval:
            self._run_lm_eval()

    def _refuse_leftovers_of(self, unused_stage: str) -> None:
        """Raise `UserError` if a skipped stage has a stored result for another model or input.

        That file would stay beside the new scores and be mistaken for part of them. A stage that
        does run needs no such check, because its ledger makes the same comparison.
        """
        name = self._stages.file_name(unused_stage)
        if not self._stages.by_chief(lambda: self._store.has(name)):
            return
        subject: dict[str, Any] = {"model": self._model.identity()}
        if self._job.input:
            opened = open_source(self._job.input, "hyperparameters.input", "test")
            subject["input"] = source_identity(opened)
        refuse_other_subject(self._store, name, subject)
        self.kept_files.append(name)

    def _read_questions(self, metrics: MetricSet) -> tuple[Input, list[Request]]:
        """Return the input and its requests. Refuse a reference that is missing or unreadable."""
        source = open_input(self._model)
        reading = source.survey(self._settings.rows)
        describe(self._model, reading)
        reading.check(needs_answers=metrics.needs_references)
        requests = list(itertools.islice(source.requests(lambda _: True), reading.rows))
        if self._model.is_reward_model:
            _refuse_single_replies(source, requests)
        if self._settings.judge:
            judge.refuse_blind_judge(self._settings.judge, requests)
        metrics.check_references([Case.of_request(request) for request in requests])
        return source, requests

    def _score_answers(self, metrics: MetricSet, source: Input, requests: list[Request]) -> None:
        ledger = self._stages.begin("answers", identity(self._model, source), len(requests))
        self._stages.by_chief(lambda: self._refuse_to_overwrite_csv(source))
        rows = self._answer(ledger, source, requests)
        self._refuse_if_all_failed(rows, ledger)
        self.scored.counts["rows"] = len(rows)
        self.scored.counts["errors"] = self._count_errors(rows)
        cases = []
        for request, row in zip(requests, rows, strict=True):
            cases += answer_rows.to_cases(request, row)
        if self._model.is_reward_model:
            scored = _score_pairs(rows)
        else:
            if all("cut" in row for row in rows):  # Rows of an earlier release lack `cut`.
                self.scored.counts["cut"] = sum(case.is_truncated for case in cases)
            if self._is_chief:
                _warn_of_cuts(cases)
                if "tool_calls" not in self._settings.metrics:  # Its tables say more.
                    _warn_of_wrong_calls(cases)
            metrics.labels = requests[0].choices or self._saved_labels()
            scored = metrics.score_cases(cases, self._job.generation.n)
        if self._job.has_environment:
            scored.add(self._score_rewards(rows))
        if self._settings.judge:
            grades = judge.grade_answers(self._stages, self._settings.judge, requests, cases)
            scored.add(grades.scored)
            samples = [sample for row in rows for sample in answer_rows.samples_in(row)]
            for number, error in grades.errors.items():
                samples[number]["judge_error"] = error
        self.scored.add(scored)
        self.prompts = [request.prompt for request in requests]
        self.answers = list(answer_rows.scored_rows(requests, rows, scored))
        self._stages.by_chief(lambda: self._save_answers(ledger, source))

    def _answer(self, ledger: Ledger, source: Input, requests: list[Request]) -> list[AnswerRow]:
        """Return each request's answer, from the ledger or else from the model."""
        work = answering(self._model, source, answer_rows.to_store)
        stored = self._stages.fill(ledger, len(requests), work)
        is_outdated = functools.partial(
            answer_rows.must_be_asked_again, is_served=self._model.is_served
        )
        if any(map(is_outdated, stored, requests)):
            log.info("An earlier release did not note cuts or calls, so the rows are asked again.")
            self._stages.by_chief(ledger.discard)
            stored = self._stages.fill(ledger, len(requests), work)
        pairs = zip(stored, requests, strict=True)
        has_episodes = self._job.agent is not None
        return [answer_rows.read_back(*pair, has_episodes=has_episodes) for pair in pairs]

    def _score_rewards(self, rows: list[AnswerRow]) -> Scored:
        """Return the mean of the environment's rewards, over the episodes that got one."""
        by_row = answer_rows.episode_rewards(rows)
        rewards: list[Any] = [reward for of_row in by_row for reward in of_row]
        if None not in rewards:
            score = mean_over_rows(mean_of(rewards), self._job.generation.n)
            return Scored({"reward": score})
        given = [[reward for reward in of_row if reward is not None] for of_row in by_row]
        means = [statistics.fmean(of_row) for of_row in given if of_row]
        if means:
            if self._is_chief:
                log.warning("%d episode(s) got no reward, and are left out.", rewards.count(None))
            # Without a value for every row, the score cannot be compared row by row.
            return Scored({"reward": mean_of(means)._replace(by_row=())})
        if not self._settings.needs_answers:
            raise nothing_to_score()
        return Scored()

    def _refuse_if_all_failed(self, rows: list[AnswerRow], ledger: Ledger) -> None:
        if all(row["error"] for row in rows):
            self._stages.by_chief(ledger.discard)  # Delete the errors, so that a rerun retries.
            raise UserError(
                f"Every row failed, so there is no score. The first: {rows[0]['error']}"
            )

    def _count_errors(self, rows: list[AnswerRow]) -> int:
        """Return the number of samples that have no answer to score, and warn of them."""
        errors = [row["error"] for row in rows if row["error"]]
        if errors and self._is_chief:
            share = f"{len(errors):,} of {len(rows):,} rows"
            log.warning("%s failed, and have no answer to score. The first: %s", share, errors[0])
        samples_per_row = self._job.generation.n
        samples = [sample for row in rows for sample in answer_rows.samples_in(row)]
        cut_in_reasoning = sum(map(answer_rows.is_truncated_in_reasoning, samples))
        if cut_in_reasoning and self._is_chief:
            log.warning(
                "In %d %s the reasoning left no room for an answer, so they count as errors. "
                "Raise `generation.max_new_tokens`.",
                cut_in_reasoning,
                "rows" if samples_per_row == 1 else "samples",
            )
        # In a row without an error of its own, some episodes may have failed.
        answered = [
            each for row in rows if not row["error"] for each in answer_rows.samples_in(row)
        ]
        failed = list(filter(None, map(answer_rows.episode_error, answered)))
        if failed and self._is_chief:
            log.warning("%d more episode(s) failed. The first: %s", len(failed), failed[0])
        return len(errors) * samples_per_row + cut_in_reasoning + len(failed)

    def _saved_labels(self) -> list[str]:
        """Return the labels that the model saved if it was trained as a classifier."""
        if self._model.is_served:
            return []
        return SavedPrompt.of(self._model.spec.tokenizer).labels or []

    def _csv_name(self, source: Input) -> str | None:
        """Return the name of the answers' CSV copy, or None unless the input is CSV or TSV."""
        is_table = any(format_of(path) in ("csv", "tsv") for path in source.opened.paths)
        return f"{self._stages.prefix}answers.csv" if is_table else None

    def _refuse_to_overwrite_csv(self, source: Input) -> None:
        name = self._csv_name(source)
        has_begun = self._store.has(f"{self._stages.file_name('answers')}.parts")
        if name and self._store.has(name) and not has_begun:
            raise UserError(f"{self._store.where}/{name} exists, and would be lost. Move it away.")

    def _save_answers(self, ledger: Ledger, source: Input) -> None:
        ledger.rewrite(self.answers)
        name = self._csv_name(source)
        if name:
            with self._store.writing(name) as path:
                write_rows(path, self.answers)

    def _compare_with_training(self) -> None:
        found = overlap.find_in_input(self._model)
        self.trained_rows = found.places
        self.scored.counts |= found.counts()
        found.tell(str(self._model.settings.name))

    def _run_lm_eval(self) -> None:
        from determined_llm.evaluation import harness  # lm-eval is optional.

        metric = self._model.trial.searcher.metric
        is_ours = metric == "none" or metric in self.scored.as_dict()
        self.scored.add(harness.score(self._stages, required_metric=None if is_ours else metric))


def _refuse_single_replies(source: Input, requests: list[Request]) -> None:
    for request in requests:
        if not (request.rejected or request.problem):
            raise UserError(
                f"{source.opened.source.path}, {request.where}: a reward model is scored on "
                "pairs. Add `chosen` and `rejected`, or use `infer` to score single replies."
            )


def _score_pairs(rows: list[AnswerRow]) -> Scored:
    """Score a reward model by how often, and by how much, it prefers the chosen reply."""
    margins = []
    for row in rows:
        chosen, rejected = row.get("rewards", (0, 0))  # A row that failed is a tie.
        margins.append(chosen - rejected)
    accuracy = mean_of([float(margin > 0) for margin in margins])
    return Scored({"accuracy": accuracy, "margin": mean_of(margins, UNBOUNDED)})


def _warn_of_cuts(cases: list[Case]) -> None:
    cut = sum(case.is_truncated for case in cases if case.answer is not None)
    if cut:
        log.warning(
            "%d answer(s) ran out of tokens, and earn nothing from a number that they end on. "
            "Raise `generation.max_new_tokens`.",
            cut,
        )


def _warn_of_wrong_calls(cases: list[Case]) -> None:
    wrong = [case for case in cases if case.answer is not None and case.has_wrong_calls]
    if wrong:
        log.warning(
            "%d answer(s) differ from their reference in tool calls, and score 0. First: %s.",
            len(wrong),
            wrong[0].where,
        )

"""Rejection sampling: a model answers each prompt several times, and the best answers are kept.

The work is a few passes over the prompts. Each has a ledger in the output's folder `NAME.parts`, so
it can pause and resume on any number of ranks:

    answers.jsonl           the model's answers, in one line for each prompt
    reward_DIGEST.jsonl     one reward of each answer, in one line for each prompt

Choosing among the answers needs no model. So the rewards, `min_reward`, `best` and `pairs` can
change without a new pass of sampling. A prompt's *number* is its row's index in the input, and its
*position* is its index among the rows that the model is asked.
"""

import collections
import contextlib
import dataclasses
import itertools
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from determined_llm.batch.ledger import Ledger, Summary
from determined_llm.batch.parts import RowResult
from determined_llm.batch.sharing import Batches, Sharing, Wanted, Work, by_chief, map_rows
from determined_llm.config.rejection import with_sampling_defaults
from determined_llm.curation import candidates, checks, reasons
from determined_llm.curation.candidates import CandidateAnswer
from determined_llm.curation.questions import Question, QuestionReader
from determined_llm.curation.scorers import (
    AnswerScore,
    FunctionScorer,
    JudgeScorer,
    RewardModelScorer,
    RolloutBuilder,
    Sampled,
    Scorer,
)
from determined_llm.curation.selection import FAILED, Rated, Selection, select, training_row
from determined_llm.data.tokens.digests import digest_of
from determined_llm.inference import answering
from determined_llm.inference.ledgers import ledger_for, sharing_for
from determined_llm.inference.model import InferenceModel
from determined_llm.plan import Plan
from determined_llm.runtime.output_store import OutputStore
from determined_llm.runtime.trial import Trial
from determined_llm.storage import checksums, files
from determined_llm.utils.console import log
from determined_llm.utils.errors import UserError

_DIGITS_OF_REWARD = 12


class RejectionSampler:
    """Samples, scores and chooses the answers for the output file `name` in `store`.

    All ranks build it and call `sample` together. Each may then call `outcomes` by itself:

        sampler = RejectionSampler(plan, trial, store, name)
        steps = sampler.sample(numbers=[0, 2, 3], rows_before=0)
        for result in sampler.outcomes(lambda number: True):
            print(result.outputs or result.reason)

    The constructor raises `UserError` for a model or a reward that cannot be used.
    """

    def __init__(self, plan: Plan, trial: Trial, store: OutputStore, name: str) -> None:
        self._trial = trial
        self._store = store
        self._name = name
        self._folder = f"{name}.parts"
        self._answers_file = f"{self._folder}/answers.jsonl"
        self._counts_file = f"{self._folder}/answer_counts.json"
        self._teacher = InferenceModel.of_job(plan, trial)
        self.job = with_sampling_defaults(self._teacher.job)
        """The job, with the columns and the prompts that the model saved in its training."""
        checks.refuse_reward_model(self._teacher.is_reward_model)
        self._reader = QuestionReader(answering.open_input(self._teacher), self.job.generation)
        self._builder = RolloutBuilder(self._teacher)
        self._scorers = list(self._open_scorers())
        self._functions = {
            scorer.key: scorer.function
            for scorer in self._scorers
            if isinstance(scorer, FunctionScorer)
        }
        checks.check_rewards(self.job, self._functions)
        self._identity = by_chief(
            trial, lambda: answering.identity(self._teacher, self._reader.source)
        )
        self._numbers = np.zeros(0, int)
        self._files: list[str] = []  # The answers, and then each scorer's scores.
        self._rows_done = 0

    def _open_scorers(self) -> Iterator[Scorer]:
        """Yield the scorers, with the cheap ones first, since a user's function may fail."""
        for name, source in self.job.rewards.items():
            if not source.model:
                yield FunctionScorer(name, source, self._builder)
        for name, source in self.job.rewards.items():
            if source.model:
                yield RewardModelScorer(name, source, self._teacher, self._builder)
        if self.job.evaluation.judge:
            yield JudgeScorer(self.job.evaluation.judge, self._teacher)

    def output_ledger(self, screening: dict[str, Any]) -> Ledger:
        """Return the ledger of the output. `screening` identifies which rows are asked."""
        rewards = {
            scorer.key: {"source": scorer.identity(), "weight": scorer.weight}
            for scorer in self._scorers
        }
        selection = self.job.curate.model_dump(include={"min_reward", "best", "pairs"})
        identity = screening | self._identity | {"scoring": rewards, "selection": selection}
        ledger = ledger_for(self._teacher, self._store, self._name, identity)
        # After any other change the stored answers are refused too, and the output would be lost.
        advice = f"To score and choose again among the same answers, delete only {self._name}."
        if self._store.has(self._name) and self._store.has(self._answers_file):
            ledger.advise_if_only({"scoring", "selection"}, advice)
        return ledger

    def sample(self, numbers: Sequence[int] | np.ndarray, rows_before: int) -> int:
        """Sample and score answers for the rows with these rising numbers, or resume that.

        All ranks must call it. `rows_before` is as for `map_rows`, and the value for the next call
        of that is returned.
        """
        self._numbers = np.asarray(numbers, np.int64)
        self._rows_done = rows_before
        self._builder.columns = by_chief(self._trial, self._survey)
        self._sample_answers()
        self._teacher.release()
        checksum = by_chief(self._trial, lambda: self._checksum_of(self._answers_file))
        scores = [self._score(scorer, checksum) for scorer in self._scorers]
        self._files = [self._answers_file, *scores]
        by_chief(self._trial, self._count_answers)
        return self._rows_done

    def _survey(self) -> list[str]:
        """Refuse rows that a reward cannot score before any sampling. Return all their columns."""
        reading = self._reader.source.survey()
        if self.job.rewards:  # They get every column.
            reading.unused_columns = []
        answering.describe(self._teacher, reading)
        reading.check(needs_answers=False)
        questions = (question for question, _ in self._read(lambda _: True, []))
        return checks.check_questions(self.job, questions, self._functions)

    # The passes

    def _sample_answers(self) -> None:
        asked = {"rows asked (digest)": digest_of(self._numbers.tolist())}
        ledger = ledger_for(self._teacher, self._store, self._answers_file, self._identity | asked)

        def work(wanted: Wanted) -> Batches:
            requests = (question.request for question, _ in self._read(wanted, []))
            batches = answering.records(self._teacher, requests, candidates.to_store)
            with contextlib.closing(batches):
                for results in batches:
                    yield [
                        dataclasses.replace(result, row=self._position_of(result.row))
                        for result in results
                    ]

        summary = self._run(ledger, work, sharing_for(self._teacher), "prompts answered")
        if summary.rows and summary.errors == summary.rows:
            error = by_chief(self._trial, lambda: next(ledger.stream_results())[0]["error"])
            by_chief(self._trial, ledger.discard)  # Forget the failures, so that a rerun retries.
            raise UserError(f"Every prompt failed, so there is no output. The first: {error}")

    def _score(self, scorer: Scorer, answers_checksum: str) -> str:
        """Have a scorer score every sound answer, and return the name of the file of scores."""
        identity = {
            "reward": scorer.identity(),
            "prompts": digest_of([self._identity, self._numbers.tolist()]),
            "answers": answers_checksum,
        }
        name = f"{self._folder}/reward_{digest_of(identity)[:12]}.jsonl"
        ledger = Ledger(self._store, name, identity)
        sharing = Sharing.BY_ROW
        if scorer.model:
            ledger = ledger_for(scorer.model, self._store, name, identity)
            sharing = sharing_for(scorer.model)

        def prompts(wanted: Wanted) -> Iterator[Sampled]:
            for question, (line,) in self._read(wanted, [self._answers_file]):
                sound = [each for each in candidates.from_stored(line) if each.is_sound]
                yield Sampled(self._position_of(question.request.number), question, sound)

        unit = f"prompts scored by {scorer.key}"
        summary = self._run(ledger, lambda wanted: scorer.score(prompts(wanted)), sharing, unit)
        if scorer.model:
            scorer.model.release()
        if summary.errors:
            by_chief(self._trial, lambda: _refuse_if_all_failed(scorer, ledger))
        return name

    def _run(self, ledger: Ledger, work: Work, sharing: Sharing, unit: str) -> Summary:
        total = len(self._numbers)
        summary = map_rows(
            self._trial,
            ledger,
            total,
            work,
            sharing=sharing,
            rows_before=self._rows_done,
            unit=unit,
        )
        self._rows_done += total
        return summary

    # Choosing

    def outcomes(self, wanted: Wanted) -> Iterator[RowResult]:
        """Yield the result of each asked row whose number is `wanted`, in the input's order."""
        asked = self._read(lambda position: wanted(int(self._numbers[position])), self._files)
        for question, lines in asked:
            number = question.request.number
            selection = self._select(lines)
            if selection.kept:
                yield RowResult(number, [training_row(question, each) for each in selection.kept])
            else:
                reason = selection.reason
                has_failed = reason == FAILED
                yield RowResult(number, [], reason, failed=has_failed, detail=selection.detail)

    def answer_counts(self) -> dict[str, int]:
        """Return how many answers met each fate, such as "kept" or "cut", in a finished job."""
        with self._store.reading(self._counts_file) as path:
            return files.read_json(path) if path.is_file() else {}

    def _count_answers(self) -> None:
        """Store the `answer_counts`, and warn of failures and of many truncated answers."""
        fates: collections.Counter[str] = collections.Counter()
        first_error = None
        for lines in self._lines(self._files):
            for answer in self._select(lines).answers:
                fates[answer.fate] += 1
                first_error = first_error or answer.error
        share = f"of {fates.total():,} answers"
        if first_error:
            message = "%s %s could not be sampled or scored. The first: %s"
            log.warning(message, f"{fates[FAILED]:,}", share, first_error)
        if fates[reasons.CUT] > fates.total() / 10:
            message = "%s %s were cut short. To keep more, raise `generation.max_new_tokens`."
            log.warning(message, f"{fates[reasons.CUT]:,}", share)
        with self._store.writing(self._counts_file) as path:
            files.write_json(path, dict(fates.most_common()))

    def _select(self, lines: Sequence[str]) -> Selection:
        """Choose among a prompt's answers, given its line from each of the files."""
        sampled = candidates.from_stored(lines[0])
        # A scorer's line has a value for each sound answer.
        scores = [iter(json.loads(line)) for line in lines[1:]]
        answers = [
            self._rate(candidate, [next(each) for each in scores])
            if candidate.is_sound
            else Rated(candidate, error=candidate.error)
            for candidate in sampled
        ]
        are_scored = bool(self._scorers) or any(candidate.is_rewarded for candidate in sampled)
        return select(answers, self.job.curate, are_scored=are_scored)

    def _rate(self, candidate: CandidateAnswer, scores: list[AnswerScore]) -> Rated:
        """Add up an answer's rewards as GRPO does, where one that is None does not count."""
        terms = [] if candidate.reward is None else [candidate.reward]
        for scorer, score in zip(self._scorers, scores, strict=True):
            if isinstance(score, str):
                return Rated(candidate, error=f"{scorer.key}: {score}")
            if score is not None:
                terms.append(score * scorer.weight)
        if not terms:
            return Rated(candidate)
        # Without rounding, 0.6 + 0.3 + 0.1 would be below a `min_reward` of 1.
        return Rated(candidate, float(f"{sum(terms):.{_DIGITS_OF_REWARD}g}"))

    # Reading

    def _read(
        self, is_wanted: Callable[[int], bool], names: Sequence[str]
    ) -> Iterator[tuple[Question, Sequence[str]]]:
        """Yield the question at each wanted position, with its line from each of the files."""
        are_wanted = np.fromiter(map(is_wanted, range(len(self._numbers))), bool)
        questions = self._reader.questions(self._numbers[are_wanted].tolist())
        lines = itertools.compress(self._lines(names), are_wanted)
        for question in questions:
            yield question, next(lines) if names else ()

    def _lines(self, names: Sequence[str]) -> Iterator[Sequence[str]]:
        """Yield the first line of each file, then the second of each, and so on."""
        with contextlib.ExitStack() as stack:
            paths = [stack.enter_context(self._store.reading(name)) for name in names]
            streams = [stack.enter_context(path.open(encoding="utf-8")) for path in paths]
            yield from zip(*streams, strict=True)

    def _position_of(self, number: int) -> int:
        return int(np.searchsorted(self._numbers, number))

    def _checksum_of(self, name: str) -> str:
        with self._store.reading(name) as path:
            return checksums.hash_file(path)


def _refuse_if_all_failed(scorer: Scorer, ledger: Ledger) -> None:
    """Raise `UserError` if a scorer gave nothing but errors. A rerun then asks it again."""
    first_error = None
    for scores in ledger.stream_results():
        if not all(isinstance(score, str) for score in scores):
            return
        first_error = first_error or next(iter(scores), None)
    ledger.discard()
    raise UserError(f"hyperparameters.{scorer.key}: it scored no answer. The first: {first_error}")

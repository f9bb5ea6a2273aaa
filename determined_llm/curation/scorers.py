"""Scores sampled answers with GRPO's rewards, or with a judge.

Each of a job's rewards has a `Scorer`. It makes one pass over the prompts, so that only one model
is loaded at a time, and so that a reward can be corrected without sampling the answers again.
"""

import abc
import contextlib
import dataclasses
import itertools
import json
import math
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from transformers import TrainerState

from determined_llm.batch.parts import RowResult
from determined_llm.batch.sharing import Batches
from determined_llm.config.inference import Generation, Judge
from determined_llm.config.job import Job
from determined_llm.config.methods import RewardSource
from determined_llm.config.model import ModelConfig
from determined_llm.curation.candidates import CandidateAnswer
from determined_llm.curation.checks import refuse_unless_reward_model
from determined_llm.curation.questions import Question
from determined_llm.data.tokens.digests import files_digest
from determined_llm.evaluation import judge
from determined_llm.evaluation.cases import Case
from determined_llm.inference.engines import answer_all, answers, open_engine
from determined_llm.inference.model import InferenceModel
from determined_llm.inference.requests import Answer, Request, Sample, refuse_broken
from determined_llm.inference.schemas import read_schema
from determined_llm.plan import make_plan
from determined_llm.training.rollouts.rewards import RewardFunction, Rollouts, chat_to_score
from determined_llm.training.rollouts.transcripts import Transcriber
from determined_llm.utils.own_functions import imported_files

AnswerScore = float | str | None
"""An answer's reward, or the error that left it without one, or None if a function gave None."""

# An async function is awaited for this many prompts together.
_PROMPTS_AT_A_TIME = 16


class Sampled(NamedTuple):
    """A question with those of its answers that are worth scoring. There may be none."""

    position: int
    """The question's index among those that the model was asked."""
    question: Question
    candidates: list[CandidateAnswer]


class Scorer(abc.ABC):
    """Gives each answer one reward. `key` is the job's key for it, such as `rewards.correct`."""

    model: InferenceModel | None = None
    """The model that gives the scores, if one does."""

    def __init__(self, key: str, weight: float) -> None:
        self.key = key
        self.weight = weight

    @abc.abstractmethod
    def identity(self) -> object:
        """Return, as a JSON value, all that the scores depend on besides the rows and answers."""

    @abc.abstractmethod
    def score(self, prompts: Iterable[Sampled]) -> Batches:
        """Yield each prompt's result, whose one output lists an `AnswerScore` for each answer."""


class RolloutBuilder:
    """Puts a question's answers into the form in which GRPO gives them to rewards."""

    def __init__(self, teacher: InferenceModel) -> None:
        job = teacher.job
        self._has_episodes = job.agent is not None
        self._transcriber = None
        # After a stop string, the tokens hold more than the answer does.
        if job.engine.renders_prompts and not (job.generation.stop or job.generation.choices):
            self._transcriber = Transcriber(teacher.spec.renderer(), system=None)
        self.columns: list[str] = []
        """The columns of all rows. A function gets None for those that a row lacks."""

    def build(self, question: Question, candidates: list[CandidateAnswer]) -> Rollouts:
        """Return the answers of one question. The texts of an episode are its last reply's."""
        row = question.for_rewards
        last_replies = [candidate.replies[-1] for candidate in candidates]
        rollouts = Rollouts(
            row | {"columns": dict.fromkeys(self.columns) | row["columns"]},
            texts=[self._whole_text(reply) for reply in last_replies],
            answers=[reply.text for reply in last_replies],
            tokens=[list(itertools.chain(*candidate.tokens)) for candidate in candidates],
            are_truncated=[False] * len(candidates),
            calls=[reply.tool_calls for reply in last_replies],
        )
        if self._has_episodes:
            rollouts.episodes = [candidate.as_episode(question.chat) for candidate in candidates]
        return rollouts

    def _whole_text(self, reply: Sample) -> str:
        """Return a reply with its reasoning and calls, which without tokens get the usual tags."""
        if self._transcriber and reply.tokens:
            return self._transcriber.whole_text(reply)
        parts = [reply.text] if reply.text else []
        for call in reply.turn.get("tool_calls", ()):
            written = json.dumps(call["function"], ensure_ascii=False)
            parts.append(f"<tool_call>\n{written}\n</tool_call>")
        reasoning = f"<think>\n{reply.reasoning}\n</think>\n\n" if reply.reasoning else ""
        return reasoning + "\n".join(parts)


class FunctionScorer(Scorer):
    """Scores with a user's function, a built-in metric or a JSON schema."""

    def __init__(self, name: str, source: RewardSource, builder: RolloutBuilder) -> None:
        super().__init__(f"rewards.{name}", source.weight)
        self.function = RewardFunction(name, source)
        self._source = source
        self._builder = builder

    def identity(self) -> object:
        """Describe the reward by its content, and not by the paths of its files."""
        if self._source.function:
            file, _, name = self._source.function.rpartition(":")
            return {"function": name, "code (digest)": files_digest(imported_files([Path(file)]))}
        if self._source.json_schema is not None:
            key = f"hyperparameters.{self.key}.json_schema"
            return {"json_schema": read_schema(self._source.json_schema, key)}
        return {"metric": self._source.metric}

    def score(self, prompts: Iterable[Sampled]) -> Batches:
        """Call the reward once for each prompt. It raises `UserError` if a function fails."""
        state = TrainerState(max_steps=1)  # A function that was written for GRPO may read it.
        unread = iter(prompts)
        while batch := list(itertools.islice(unread, _PROMPTS_AT_A_TIME)):
            results = [_result(prompt, []) for prompt in batch if not prompt.candidates]
            answered = [prompt for prompt in batch if prompt.candidates]
            groups = [self._builder.build(each.question, each.candidates) for each in answered]
            for prompt, values in zip(answered, self.function.score(groups, state), strict=True):
                results.append(_result(prompt, [None if math.isnan(x) else x for x in values]))
            yield results


class RewardModelScorer(Scorer):
    """Scores with a model that a run of `task: reward` has trained."""

    model: InferenceModel

    def __init__(
        self, name: str, source: RewardSource, teacher: InferenceModel, builder: RolloutBuilder
    ) -> None:
        super().__init__(f"rewards.{name}", source.weight)
        self.model = _model_of(Job(task="infer", model=ModelConfig(name=source.model)), teacher)
        self._builder = builder
        refuse_unless_reward_model(f"{self.key}.model", self.model.spec)

    def identity(self) -> object:
        """Describe the reward model by its files."""
        return self.model.identity()

    def score(self, prompts: Iterable[Sampled]) -> Batches:
        """Score each prompt's answers by themselves.

        A score depends in its last bits on the sequences that share its pass. With one prompt at a
        time, it does not depend on how the prompts are divided among the ranks.
        """
        quote = self.model.spec.renderer().quote
        with contextlib.closing(open_engine(self.model)) as engine:
            for prompt in prompts:
                scored = answer_all(engine, list(self._requests(prompt, quote)))
                for answer in scored:
                    refuse_broken(answer)
                scores = [each.scores[0] if each.scores else each.error for each in scored]
                yield [_result(prompt, scores)]

    def _requests(self, prompt: Sampled, quote: Callable[[str], str]) -> Iterator[Request]:
        if not prompt.candidates:
            return
        rollouts = self._builder.build(prompt.question, prompt.candidates)
        for index in range(len(prompt.candidates)):
            chat = chat_to_score(rollouts, index, quote)
            yield Request(prompt.question.request.number, chat, Generation())


class JudgeScorer(Scorer):
    """Has a judge grade each answer by a rubric, from 0 to 1, as the task `evaluate` does."""

    model: InferenceModel

    def __init__(self, settings: Judge, teacher: InferenceModel) -> None:
        super().__init__("evaluation.judge", weight=1.0)
        self.model = _model_of(judge.job_of(settings), teacher)
        self._rubric = settings.rubric

    def identity(self) -> object:
        """Describe the judge by its model and its rubric."""
        return {"model": self.model.identity(), "rubric": self._rubric}

    def score(self, prompts: Iterable[Sampled]) -> Batches:
        """Keep the judge's engine busy, and yield a prompt once all its answers are graded."""
        owners: dict[int, tuple[Sampled, int]] = {}  # The key is the `id` of a request.
        grades: dict[int, dict[int, AnswerScore]] = {}  # By position, and then by answer.
        finished: list[RowResult] = []

        def requests() -> Iterator[Request]:
            for prompt in prompts:
                if not prompt.candidates:
                    finished.append(_result(prompt, []))
                for index, candidate in enumerate(prompt.candidates):
                    request = self._request(prompt.question, candidate)
                    owners[id(request)] = (prompt, index)
                    yield request

        with contextlib.closing(open_engine(self.model)) as engine:
            for graded in answers(engine, requests()):
                for answer in graded:
                    prompt, index = owners.pop(id(answer.request))
                    of_prompt = grades.setdefault(prompt.position, {})
                    of_prompt[index] = _grade_of(answer)
                    if len(of_prompt) == len(prompt.candidates):
                        del grades[prompt.position]
                        finished.append(_result(prompt, [of_prompt[n] for n in sorted(of_prompt)]))
                yield finished.copy()
                finished.clear()
        yield finished

    def _request(self, question: Question, candidate: CandidateAnswer) -> Request:
        asked = question.request
        replies = candidate.replies
        calls = replies[-1].tool_calls
        if asked.reference_calls:  # An episode's calls precede its last reply.
            calls = [call for reply in replies for call in reply.tool_calls or ()]
        case = dataclasses.replace(Case.of_request(asked), answer=replies[-1].text, calls=calls)
        return judge.grading_request(self.model.job, self._rubric, asked.number, asked, case)


def _model_of(job: Job, teacher: InferenceModel) -> InferenceModel:
    """Return the model of an `infer` job, to run on the teacher's hardware."""
    return InferenceModel(make_plan(job, teacher.plan.hardware), teacher.trial, job.base_model)


def _grade_of(answer: Answer) -> AnswerScore:
    refuse_broken(answer)
    if answer.request.problem:  # Its tool calls are not the row's, so the judge was not asked.
        return 0.0
    graded = judge.grade_in(answer)
    grade = graded.get("grade")
    return grade if isinstance(grade, float) else str(graded["error"])


def _result(prompt: Sampled, scores: list[AnswerScore]) -> RowResult:
    has_failed = any(isinstance(score, str) for score in scores)
    return RowResult(prompt.position, [scores], failed=has_failed)

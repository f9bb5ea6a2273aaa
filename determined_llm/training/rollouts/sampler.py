"""Samples a group of answers for each prompt from the model in training, and rewards them."""

import itertools
import json
from typing import Any

import numpy as np
import torch
import xxhash

from determined_llm.callback.session import Diverged
from determined_llm.config.inference_settings import Generation
from determined_llm.forward.scores import score
from determined_llm.inference.engines.finite import is_broken
from determined_llm.inference.model import InferenceModel
from determined_llm.inference.requests import Answer, Engine, Request
from determined_llm.rendering.chat import ChatFormat
from determined_llm.rendering.example import Example
from determined_llm.rendering.records import Chat
from determined_llm.training.frozen import Frozen
from determined_llm.training.rollouts.rewards import Rollouts, as_shown, open_functions
from determined_llm.training.rollouts.transcripts import Transcriber
from determined_llm.training.steps import Group, Step
from determined_llm.training.trainer import StepTrainer
from determined_llm.utils.errors import UserError


class Sampler:
    """Every method is collective, and gives all ranks the same result."""

    def __init__(self, model: InferenceModel, trainer: StepTrainer) -> None:
        self._model, self._trainer, self._job = model, trainer, model.job
        self._functions = open_functions(self._job.rewards)
        self._columns = self._survey_rows()
        self._transcriber = Transcriber(model.spec.tokenizer, self._job.dataset.system)
        self._judges = {
            key.split(".", 1)[1].removesuffix(".model"): _Judge(key, model, trainer)
            for key in self._job.frozen_models
        }
        self._engine: Engine | None = None

    def _survey_rows(self) -> list[str]:
        """Check every row's reference before the first step, and return all the rows' columns."""
        trainer, ranks = self._trainer, self._model.trial.ranks
        held_out = trainer.eval_dataset or {}
        sets = [trainer.train_dataset]
        sets += held_out.values() if isinstance(held_out, dict) else [held_out]
        # A resumed run's rows were checked when it began.
        checking = () if self._model.plan.is_resumed else self._functions.values()
        columns: set[str] = set()
        failure = None
        try:
            for steps in sets:
                for example in steps.stored_examples(ranks.rank, ranks.size):
                    row = json.loads(str(example.fields))
                    columns.update(row["columns"])
                    for function in checking:
                        function.check_row(row)
        except UserError as error:
            failure = error
        return sorted(set().union(*self._from_all_ranks({ranks.rank: failure or columns})))

    @torch.compiler.set_stance("force_eager")
    def sample(self, step: Step) -> list[Rollouts]:
        trainer, ranks = self._trainer, self._model.trial.ranks
        requests = [self._request(step, number) for number in range(len(step.groups))]
        trainer.model.eval()
        with trainer.parallelism.gathered(trainer) as is_alone, trainer.accelerator.autocast():
            self._engine = self._engine or self._model.open_engine(is_alone)
            mine = requests[ranks.rank :: ranks.size] if is_alone else requests
            answers = itertools.chain.from_iterable(self._engine.answers(iter(mine)))
            found = {answer.request.number: self._read(answer) for answer in answers}
        return self._from_all_ranks(found)

    def _request(self, step: Step, number: int) -> Request:
        grpo, (prompt,) = self._job.grpo, step.groups[number].sequences
        count = grpo.num_generations
        settings = Generation(
            **grpo.model_dump(include={"temperature", "top_p", "repetition_penalty"}),
            max_new_tokens=grpo.max_completion_length,
            top_k=grpo.top_k or None,
            min_p=grpo.min_p or 0.0,
            n=count if step.is_training else grpo.num_generations_eval or count,
        )
        # Each validation draws the same numbers, so that only the model makes them differ.
        moment = self._trainer.state.global_step + 1 if step.is_training else 0
        content = xxhash.xxh3_64_intdigest(prompt.input_ids.tobytes())
        repeats = sum(
            np.array_equal(g.sequences[0].input_ids, prompt.input_ids) for g in step.groups[:number]
        )
        entropy = np.random.SeedSequence([self._trainer.args.seed, moment, content, repeats])
        seed = int(entropy.generate_state(1, np.uint64)[0])
        tokens = prompt.input_ids.tolist()
        system = self._transcriber.system_of(tokens)
        row = as_shown(json.loads(str(prompt.fields)), system, self._columns)
        return Request(number, tokens, settings, row, templated=True, seed=seed, wants_entropy=True)

    def _read(self, answer: Answer) -> Rollouts | UserError:
        if is_broken(answer) and self._trainer.state.global_step:
            return Diverged("the model's logits are not finite")
        if answer.error:
            where = answer.request.fields["where"]
            return UserError(
                f"Cannot answer {where} of the data: {answer.error.partition(': ')[2]}"
            )
        row, prompt, samples = answer.request.fields, answer.request.prompt, answer.samples
        assert isinstance(prompt, list)
        samples = samples or [answer]
        tokens = [list(sample.tokens or ()) for sample in samples]
        are_cut = [sample.is_cut for sample in samples]
        written = [
            self._transcriber.read(row, prompt, reply, is_cut)
            for reply, is_cut in zip(tokens, are_cut, strict=True)
        ]
        return Rollouts(
            row,
            texts=[each.text for each in written],
            answers=[each.answer for each in written],
            tokens=tokens,
            are_cut=are_cut,
            entropy=sum(sample.entropy for sample in samples),
            calls=[each.calls for each in written],
        )

    def _from_all_ranks(self, found: dict[int, Any]) -> list[Any]:
        """A failure on one rank ends them all."""
        for others in self._model.trial.allgather(found):
            found |= others
        values = [found[number] for number in sorted(found)]
        if failure := next((value for value in values if isinstance(value, UserError)), None):
            raise failure
        return values

    def reward(self, groups: list[Rollouts]) -> dict[str, np.ndarray]:
        """Return each reward as `(prompts, answers)`, with NaN where it gave none.

        The groups gain what the functions logged.
        """
        ranks, state = self._model.trial.ranks, self._trainer.state
        numbers = range(ranks.rank, len(groups), ranks.size)
        mine = [groups[number] for number in numbers]
        found: dict[int, Any] = {}
        try:
            scores = {name: each.score(mine, state) for name, each in self._functions.items()}
            for place, number in enumerate(numbers):
                found[number] = {name: scores[name][place] for name in scores}, mine[place].logs
        except UserError as error:
            found[ranks.rank] = error
        rows = []
        for group, (row, logs) in zip(groups, self._from_all_ranks(found), strict=True):
            group.logs = logs
            rows.append(row)
        rewards = {name: np.array([row[name] for row in rows]) for name in self._functions}
        rewards |= {name: judge(groups) for name, judge in self._judges.items()}
        return {name: rewards[name] for name in self._job.rewards}


class _Judge:
    """A reward model. It may have another tokenizer and template than the policy."""

    def __init__(self, key: str, model: InferenceModel, trainer: StepTrainer) -> None:
        self._key, self._trainer, self._frozen = key, trainer, Frozen(key, model, trainer, None)
        self._chat = ChatFormat(self._frozen.spec.tokenizer, None)

    def __call__(self, groups: list[Rollouts]) -> np.ndarray:
        chats = [
            Group([self._encode(group, text)], weight=1) for group in groups for text in group.texts
        ]
        padding = self._frozen.model.config.get_text_config().pad_token_id

        def compute(batch: list[Group], _: object) -> list[float]:
            with self._frozen.running() as forward:
                return score(forward, [g.sequences[0].input_ids for g in batch], padding).tolist()

        scores = np.array(self._trainer.map_groups(Step(chats, True), compute)).reshape(
            len(groups), -1
        )
        for group, values in zip(groups, scores, strict=True):
            if not np.isfinite(values).all():
                raise UserError(
                    f"hyperparameters.{self._key}: it gave no number for {group.where}."
                )
        return scores

    def _encode(self, group: Rollouts, text: str) -> Example:
        # The template trusts a reply, in which the policy could spell a turn of its own.
        answer = self._chat.quoter.quote(text)
        turns = [*group.row["turns"], {"role": "assistant", "content": answer}]
        tokens = np.array(self._chat.encode_whole(Chat(turns, group.row.get("tools")), group.where))
        if len(tokens) >= self._frozen.limit:
            raise UserError(
                f"hyperparameters.{self._key}: an answer to {group.where} is longer than its "
                f"{self._frozen.limit:,} positions. Lower `grpo.max_completion_length`."
            )
        return Example(tokens, tokens)

"""Samples a group of answers for each prompt from the model in training, and rewards them."""

import itertools
import json
from typing import Any

import numpy as np
import torch
import xxhash

from determined_llm.callback.session import Diverged
from determined_llm.config.inference_settings import Generation
from determined_llm.data.chat import ChatFormat
from determined_llm.data.encoding import Example
from determined_llm.data.layouts import Chat
from determined_llm.forward.scores import score
from determined_llm.inference.engines.finite import is_broken
from determined_llm.inference.model import InferenceModel
from determined_llm.inference.requests import Answer, Engine, Request
from determined_llm.training.frozen import Frozen
from determined_llm.training.rewards import Rollouts, open_functions
from determined_llm.training.steps import Group, Step
from determined_llm.training.trainer import StepTrainer
from determined_llm.utils.errors import UserError


class Sampler:
    """Every method is collective, and gives all ranks the same result."""

    def __init__(self, model: InferenceModel, trainer: StepTrainer) -> None:
        self._model, self._trainer, self._job = model, trainer, model.job
        self._functions = open_functions(self._job.rewards)
        self._judges = {
            key.split(".", 1)[1].removesuffix(".model"): _Judge(key, model, trainer)
            for key in self._job.frozen_models
        }
        self._engine: Engine | None = None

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
        row = json.loads(str(prompt.fields))
        tokens = prompt.input_ids.tolist()
        return Request(number, tokens, settings, row, templated=True, seed=seed, wants_entropy=True)

    def _read(self, answer: Answer) -> Rollouts | UserError:
        if is_broken(answer) and self._trainer.state.global_step:
            return Diverged("the model's logits are not finite")
        if answer.error:
            where = answer.request.fields["where"]
            return UserError(
                f"Cannot answer {where} of the data: {answer.error.partition(': ')[2]}"
            )
        samples, decode = answer.samples or [answer], self._model.spec.tokenizer.decode
        tokens = [list(sample.tokens or ()) for sample in samples]
        texts = [
            decode(each, skip_special_tokens=True) if s.reasoning is not None else s.text
            for s, each in zip(samples, tokens, strict=True)
        ]
        are_cut = [sample.finish_reason == "length" for sample in samples]
        said, entropy = [s.text for s in samples], sum(s.entropy for s in samples)
        return Rollouts(answer.request.fields, texts, said, tokens, are_cut, entropy)

    def _from_all_ranks(self, found: dict[int, Any]) -> list[Any]:
        """A failure on one rank ends them all."""
        for others in self._model.trial.allgather(found):
            found |= others
        values = [found[number] for number in sorted(found)]
        if failure := next((value for value in values if isinstance(value, UserError)), None):
            raise failure
        return values

    def reward(self, groups: list[Rollouts]) -> dict[str, np.ndarray]:
        """For each reward, `(prompts, answers)`, with NaN where it gave none."""
        ranks, state, found = self._model.trial.ranks, self._trainer.state, dict[int, Any]()
        for number in range(ranks.rank, len(groups), ranks.size):
            try:
                found[number] = {n: f(groups[number], state) for n, f in self._functions.items()}
            except UserError as error:
                found[number] = error
        rows = self._from_all_ranks(found)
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
            Group([self._encode(group, answer)], weight=1)
            for group in groups
            for answer in group.answers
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

    def _encode(self, group: Rollouts, answer: str) -> Example:
        turns = [*group.row["turns"], {"role": "assistant", "content": answer}]
        tokens = np.array(self._chat.encode_whole(Chat(turns), group.where))
        if len(tokens) >= self._frozen.limit:
            raise UserError(
                f"hyperparameters.{self._key}: an answer to {group.where} is longer than its "
                f"{self._frozen.limit:,} positions. Lower `grpo.max_completion_length`."
            )
        return Example(tokens, tokens)

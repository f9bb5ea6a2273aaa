"""Runs the tasks of lm-eval, EleutherAI's evaluation harness.

Every rank runs all of lm-eval, and only the model calls are divided among the ranks. lm-eval's
requests are grouped into chunks of 32. Each chunk is one "row" (unit of work) of a stage, which
stores finished rows so that the evaluation can pause and resume. The replies of a model that
reasons come from the job's own engine instead, with one request to a row.
"""

import fnmatch
import importlib.metadata
import itertools
import math
import numbers
import os
import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import lm_eval
from accelerate.utils import find_executable_batch_size
from lm_eval.api.instance import Instance
from lm_eval.api.model import LM
from lm_eval.api.task import ConfigurableTask, Task
from lm_eval.models.huggingface import HFLM
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.tasks import TaskManager

from determined_llm.batch.parts import RowResult
from determined_llm.batch.sharing import Batches, Wanted
from determined_llm.config.inference import Generation
from determined_llm.data.tokens.digests import digest_of
from determined_llm.evaluation.intervals import SHARE, UNBOUNDED, Bounds, Score, Scored
from determined_llm.evaluation.stages import StageRunner
from determined_llm.inference.answering import records
from determined_llm.inference.model import InferenceModel
from determined_llm.inference.requests import NOT_FINITE, Answer, Request, broken_model
from determined_llm.models.configs import position_limit, rotary_switch
from determined_llm.rendering.messages import split_generated
from determined_llm.rendering.renderer import RenderSettings
from determined_llm.utils.console import log
from determined_llm.utils.errors import UserError, first_line, near_match

_KEY = "hyperparameters.evaluation.lm_eval"
_REQUESTS_PER_ROW = 32
_CPU_BATCH_SIZE = 4
_LENGTH_MARGIN = 16  # lm-eval may add special tokens, and may tokenize a text in two parts.
_SAMPLING_KEYS = {"temperature", "top_p", "top_k", "min_p", "repetition_penalty"}
_BOUNDS = {
    **dict.fromkeys(("perplexity", "word_perplexity", "byte_perplexity"), Bounds(1, math.inf)),
    **dict.fromkeys(("bits_per_byte", "ter", "brier_score"), Bounds(0, math.inf)),
    **dict.fromkeys(("bleu", "chrf"), Bounds(0, 100)),
    "mcc": Bounds(-1, 1),
}


def score(stages: StageRunner, required_metric: str | None) -> Scored:
    """Run the tasks in the job's `evaluation.lm_eval` on `stages.model`, and return the scores.

    All ranks must call it. Scores are named `TASK/METRIC`, followed by `,FILTER` if the task has an
    answer filter. Only rank 0 is guaranteed to get them.

    `required_metric` is the metric that a hyperparameter search optimizes. If no task can produce
    it, `UserError` is raised before the tasks run.
    """
    settings = stages.model.job.evaluation
    manager = _task_manager(settings.lm_eval, required_metric)
    as_chat = _uses_chat_template(stages.model)
    os.environ["DISABLE_MULTIPROC"] = "1"  # lm-eval's bootstrap would fork beside a running model.
    try:
        outcome = lm_eval.simple_evaluate(
            _StagedModel(stages),
            tasks=settings.lm_eval,
            task_manager=manager,
            limit=settings.rows,
            apply_chat_template=as_chat,
            log_samples=False,
            bootstrap_iters=200,
        )
    except (FileNotFoundError, ConnectionError) as error:
        raise UserError(f"{_KEY}: cannot load a task's data: {first_line(error)}") from None
    except ImportError as error:
        raise _missing_package(error) from None
    return _read_scores(outcome) if outcome else Scored()


class _StagedModel(LM):
    """The model as lm-eval sees it. lm-eval calls its public methods."""

    def __init__(self, stages: StageRunner) -> None:
        super().__init__()
        self._stages = stages
        self._model = stages.model

    def loglikelihood(self, requests: list[Instance]) -> list[Any]:
        return [tuple(pair) for pair in self._run("loglikelihood", requests)]  # JSON gave lists.

    def loglikelihood_rolling(self, requests: list[Instance]) -> list[Any]:
        return self._run("loglikelihood_rolling", requests)

    def generate_until(self, requests: list[Instance]) -> list[Any]:
        generation = self._model.job.generation
        if generation.chat:
            renderer = self._model.spec.renderer(RenderSettings.for_generation(generation))
            if renderer.reasoning_tags:
                return self._reply_after_reasoning(requests)
        return [_without_reasoning(text) for text in self._run("generate_until", requests)]

    @property
    def tokenizer_name(self) -> str:
        return str(self._model.settings.name)

    def chat_template(self, _: object = False) -> str:
        return str(self._model.spec.tokenizer.get_chat_template())

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        options: dict[str, Any] = {
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": not add_generation_prompt,
            "tokenize": False,
        }
        options |= self._model.job.generation.template_arguments or {}
        return str(self._model.spec.tokenizer.apply_chat_template(chat_history, **options))

    def _reply_after_reasoning(self, requests: list[Instance]) -> list[str]:
        """Answer with the job's engine, as a resumable stage, and leave out the reasoning.

        lm-eval's `HFLM` would stop at a stop text inside the reasoning, and would take reasoning
        that was cut off for the answer.
        """
        model = self._model

        def work(wanted: Wanted) -> Batches:
            numbers = filter(wanted, range(len(requests)))
            asked = (_as_request(model, number, *requests[number].args) for number in numbers)
            return records(model, asked, _reply_or_none)

        replies = self._stages.complete("lm_eval_replies", _identity(requests), len(requests), work)
        if None in replies and model.ranks.is_chief:
            log.warning(
                "%d of %d answers to lm-eval ran out of tokens while reasoning, and count as "
                "empty. Raise `generation_kwargs.max_gen_toks` in a copy of the task's file, or "
                "turn thinking off in `generation.template_arguments`.",
                replies.count(None),
                len(replies),
            )
        return [reply or "" for reply in replies]

    def _run(self, method: str, requests: list[Instance]) -> list[Any]:
        """Answer `requests` with the named method of lm-eval's `HFLM`, as a resumable stage."""
        model = self._model
        starts = range(0, len(requests), _REQUESTS_PER_ROW)
        rows = [requests[start : start + _REQUESTS_PER_ROW] for start in starts]

        def work(wanted: Wanted) -> Batches:
            usual_size = _CPU_BATCH_SIZE if model.plan.hardware.is_cpu else _REQUESTS_PER_ROW
            first_size = model.job.engine.batch_size or usual_size
            wrapper = HFLM(model.weights, tokenizer=model.spec.tokenizer, batch_size=first_size)

            # The decorator passes `batch_size`, and retries with a smaller one after an OOM.
            @find_executable_batch_size(starting_batch_size=first_size)
            def answer(batch_size: int, row: list[Instance]) -> list[Any]:
                wrapper.batch_size_per_gpu = 1 if _may_switch_rotary(model, row) else batch_size
                with model.weights.register_forward_hook(_refuse_broken_logits):
                    return list(getattr(wrapper, method)(row, disable_tqdm=True))

            for number in filter(wanted, range(len(rows))):
                yield [RowResult(number, outputs=[answer(rows[number])])]

        outputs = self._stages.complete(f"lm_eval_{method}", _identity(requests), len(rows), work)
        return list(itertools.chain.from_iterable(outputs))


def _identity(requests: list[Instance]) -> dict[str, str]:
    return {"requests (digest)": digest_of([repr(request.args) for request in requests])}


def _without_reasoning(text: str) -> str:
    """Return a generated text without the `<think>` block that it begins with, if it has one."""
    return split_generated(text)[1] if text.lstrip().startswith("<think>") else text


def _as_request(model: InferenceModel, number: int, chat: str, options: dict[str, Any]) -> Request:
    """Return an engine's request for a rendered chat and a task's `generation_kwargs`."""
    given = dict(normalize_gen_kwargs(options))
    settings: dict[str, Any] = {"stop": list(filter(None, given.pop("until")))}
    settings["max_new_tokens"] = given.pop("max_gen_toks")
    del given["do_sample"]  # The temperature is 0 without it.
    # A `top_k` of 0 or -1 means no limit, and one beam means no beam search.
    if (given.get("top_k") or 0) <= 0:
        given.pop("top_k", None)
    if given.get("num_beams") == 1:
        del given["num_beams"]
    if unknown := given.keys() - _SAMPLING_KEYS:
        raise UserError(
            f"{_KEY}: a task sets `generation_kwargs.{min(unknown)}`, which cannot be applied to "
            "a model that reasons. Remove it in a copy of the task's file."
        )
    template_arguments = model.job.generation.template_arguments
    generation = Generation(**settings, **given, template_arguments=template_arguments)

    tokenizer = model.spec.tokenizer
    has_bos = bool(tokenizer.bos_token) and chat.startswith(tokenizer.bos_token)
    tokens = tokenizer(chat, add_special_tokens=not has_bos, verbose=False)["input_ids"]
    if limit := position_limit(model.spec.config):
        if generation.max_new_tokens >= limit:
            raise UserError(
                f"{_KEY}: a task asks for {generation.max_new_tokens:,} tokens, and the model has "
                f"{limit:,} positions. Lower `generation_kwargs.max_gen_toks` in its file."
            )
        tokens = tokens[generation.max_new_tokens - limit :]  # lm-eval also keeps a prompt's end.
    return Request(number, tokens, generation, templated=True)


def _may_switch_rotary(model: InferenceModel, requests: list[Instance]) -> bool:
    """Return whether one of `requests` may be long enough to get LongRoPE's long frequencies.

    It would give them to all of its batch, so the requests must then run one at a time.
    """
    switch = rotary_switch(model.spec.config)
    if switch == math.inf:
        return False
    for request in requests:
        text = "".join(part for part in request.args if isinstance(part, str))
        length = len(model.spec.tokenizer(text, verbose=False)["input_ids"])
        if isinstance(request.args[-1], dict):  # The settings of a request to generate.
            length += normalize_gen_kwargs(request.args[-1])["max_gen_toks"]
        if length + _LENGTH_MARGIN > switch:
            return True
    return False


def _reply_or_none(answer: Answer) -> str | None:
    """Return an answer's text, or None if the tokens ran out while the model was reasoning."""
    if answer.error:
        raise UserError(f"{_KEY}: cannot answer {answer.error}")
    return None if answer.first.is_truncated_in_reasoning else answer.first.text


def _missing_package(error: Exception) -> UserError:
    """Return the error for a task that cannot import a package, with the extra that installs it."""
    module = str(getattr(error, "name", None)).partition(".")[0].replace("_", "[-_]")
    requirements = "\n".join(importlib.metadata.requires("lm_eval") or ())
    extras = re.findall(rf"""(?im)^{module}\b.*extra == ["']([\w-]+)""", requirements)
    remedy = "Install it."
    if extras:
        commands = (f"`pip install 'lm-eval[{extra}]'`" for extra in dict.fromkeys(extras))
        remedy = f"Install lm-eval's extra for the task, with {' or '.join(commands)}."
    return UserError(
        f"{_KEY}: a task needs a package that is missing ({first_line(error)}). {remedy}"
    )


def _runs_code(task: str) -> UserError:
    return UserError(
        f"{_KEY}: {task} runs code that the model writes, and a job has no sandbox for that. "
        "Export the model, and run lm-eval on it in a sandbox."
    )


def _refuse_broken_logits(_module: object, _inputs: object, output: Any) -> None:
    if not output.logits.amax(-1).isfinite().all():
        raise broken_model(f"Cannot run lm-eval's tasks: {NOT_FINITE}")


class _CheckingManager(TaskManager):
    """Checks the tasks and `required_metric` at the moment when lm-eval loads the tasks.

    They must not be loaded sooner, since some shuffle their rows by the seed that lm-eval sets.
    """

    required_metric: str | None = None

    def load(self, task_list: Any) -> Any:
        try:
            loaded = super().load(task_list)
        except AssertionError as error:  # Some tasks assert the version of a package.
            if "pip install" not in str(error):
                raise
            raise _missing_package(error) from None
        for name, task in loaded["tasks"].items():
            if getattr(task, "UNSAFE_CODE", False):
                raise _runs_code(name)
        if self.required_metric:
            _check_metric(self.required_metric, loaded["tasks"], loaded["groups"])
        return loaded


def _task_manager(tasks: list[str], required_metric: str | None) -> _CheckingManager:
    """Return the loader of `tasks`, which are files or lm-eval's names. Refuse an unknown name."""
    names = [task for task in tasks if not Path(task).is_file()]
    manager = _CheckingManager(include_defaults=bool(names))
    manager.required_metric = required_metric
    for name in names:
        if name not in manager.all_tasks:
            hint = near_match(name, manager.all_tasks) or " Check the name or the path."
            raise UserError(f"{_KEY}: lm-eval has no task {name}.{hint}")
        # Look before the task is loaded, since loading `humaneval` already tries to run code.
        if unsafe := next(_tasks_that_run_code(manager, name), None):
            raise _runs_code(unsafe)
    return manager


def _tasks_that_run_code(manager: TaskManager, name: str) -> Iterator[str]:
    """Yield those tasks of a task's, group's or tag's name that lm-eval marks as unsafe."""
    entry = manager.task_index.get(name)
    if entry is None:
        return
    config = entry.cfg or {}
    if config.get("unsafe_code"):
        yield name
    members = config.get("task") if entry.cfg else sorted(entry.tags)
    for member in members if isinstance(members, list) else ():
        member_name = member.get("task") if isinstance(member, dict) else member
        if isinstance(member_name, str) and member_name != name:
            yield from _tasks_that_run_code(manager, member_name)


def _check_metric(metric: str, tasks: Mapping[str, Task], groups: Collection[str]) -> None:
    patterns = [f"{group}/*" for group in groups]
    for name, task in tasks.items():
        patterns += _score_patterns(name, task)
    if not any(metric == each or fnmatch.fnmatchcase(metric, each) for each in patterns):
        hint = near_match(metric, patterns) or f" Use one of {', '.join(patterns[:20])}."
        raise UserError(f"searcher.metric: lm-eval's tasks give no {metric}.{hint}")


def _score_patterns(name: str, task: Task) -> list[str]:
    """Return glob patterns for a task's score names, with `*` for names not known in advance."""
    metrics = list(task.aggregation())
    is_stock = type(task) is ConfigurableTask and not task.get_config("process_results")
    if not is_stock or task.OUTPUT_TYPE == "generate_until":  # The task's code may add scores.
        metrics.append("*")
    filters = task.get_config("filter_list") or [{"name": "none"}]
    return [
        f"{name}/{metric},{answer_filter['name']}".removesuffix(",none")
        for metric, answer_filter in itertools.product(metrics, filters)
    ]


def _uses_chat_template(model: InferenceModel) -> bool:
    """Whether the job asks for prompts in the chat template. Warn if a chat model goes without."""
    as_chat = model.job.generation.chat
    has_template = bool(model.spec.tokenizer.chat_template)
    if as_chat and not has_template:
        raise UserError("hyperparameters.generation.chat: the model has no template. Remove it.")
    if has_template and as_chat is None:
        log.warning(
            "lm-eval's prompts are plain text, as for most published scores. This is a chat model: "
            "`generation.chat: true` puts them in its template."
        )
    return bool(as_chat)


def _read_scores(outcome: Mapping[str, Any]) -> Scored:
    """Convert lm-eval's results to scores with intervals of 1.96 standard errors on each side.

    lm-eval names a score `METRIC,FILTER`, and its standard error `METRIC_stderr,FILTER`.
    """
    scored = Scored()
    for task, values in outcome["results"].items():
        rows = outcome["n-samples"].get(task, {}).get("effective") or values.get("sample_len", 0)
        for name, value in values.items():
            is_score = isinstance(value, numbers.Real) and "," in name and "_stderr," not in name
            if not is_score:
                continue
            standard_error = values.get(name.replace(",", "_stderr,"))
            half = 1.96 * standard_error if isinstance(standard_error, float) else math.nan
            mean = float(value)
            bounds = _bounds(name.partition(",")[0], mean)
            full_name = f"{task}/{name.removesuffix(',none')}"
            scored.scores[full_name] = Score(mean, mean - half, mean + half, rows).within(bounds)
    return scored


def _bounds(metric: str, value: float) -> Bounds:
    """Guess a score's range. Most are fractions from 0 to 1, which some tasks give in percent."""
    if metric in _BOUNDS:
        return _BOUNDS[metric]
    if value < 0 or metric.endswith("diff"):
        return UNBOUNDED
    if value <= 1:
        return SHARE
    is_percent = value <= 100 and metric.startswith(("acc", "exact", "em", "f1", "rouge", "bleu"))
    return Bounds(0, 100 if is_percent else math.inf)

"""Runs lm-eval's tasks, with the model's work shared out and kept like any other rows."""

import fnmatch
import math
import numbers
import os
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import lm_eval
from accelerate.utils import find_executable_batch_size
from lm_eval.api.instance import Instance
from lm_eval.api.model import LM
from lm_eval.api.task import ConfigurableTask, Task
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

from determined_llm.data.tokens.digests import digest_of
from determined_llm.evaluation.breakdowns import Scored
from determined_llm.evaluation.intervals import SHARE, UNBOUNDED, Bounds, Score
from determined_llm.inference.engines.finite import NOT_FINITE, broken_model
from determined_llm.inference.ledger import Batches
from determined_llm.inference.model import InferenceModel
from determined_llm.inference.sharding import Work
from determined_llm.utils.console import log
from determined_llm.utils.errors import UserError, first_line, near_match

Complete = Callable[[str, dict[str, Any], int, Work], list[Any]]
"""Given a stage's name, what identifies it, its size and its work, returns all its results."""
_PATH = "hyperparameters.evaluation.lm_eval"
_REQUESTS_IN_A_ROW = 32
_BOUNDS = {
    **dict.fromkeys(("perplexity", "word_perplexity", "byte_perplexity"), Bounds(1, math.inf)),
    **dict.fromkeys(("bits_per_byte", "ter", "brier_score"), Bounds(0, math.inf)),
    **dict.fromkeys(("bleu", "chrf"), Bounds(0, 100)),
    "mcc": Bounds(-1, 1),
}


def _refuse_broken_logits(_: object, __: object, output: Any) -> None:
    if not output.logits.amax(-1).isfinite().all():
        raise broken_model(f"Cannot run lm-eval's tasks: {NOT_FINITE}")


class _Shared(LM):
    def __init__(self, model: InferenceModel, complete: Complete) -> None:
        super().__init__()
        self._model, self._complete = model, complete

    def loglikelihood(self, requests: list[Instance]) -> list[Any]:
        return [tuple(pair) for pair in self._run("loglikelihood", requests)]

    def loglikelihood_rolling(self, requests: list[Instance]) -> list[Any]:
        return self._run("loglikelihood_rolling", requests)

    def generate_until(self, requests: list[Instance]) -> list[Any]:
        return self._run("generate_until", requests)

    @property
    def tokenizer_name(self) -> str:
        return str(self._model.settings.name)

    def chat_template(self, _: object = False) -> str:
        return str(self._model.spec.tokenizer.get_chat_template())

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        arguments = self._model.job.generation.template_arguments or {}
        options = {"add_generation_prompt": add_generation_prompt, "tokenize": False}
        options["continue_final_message"] = not add_generation_prompt
        text = self._model.spec.tokenizer.apply_chat_template(chat_history, **options | arguments)
        return str(text)

    def _run(self, kind: str, requests: list[Instance]) -> list[Any]:
        size, model = _REQUESTS_IN_A_ROW, self._model
        chunks = [requests[start : start + size] for start in range(0, len(requests), size)]

        def work(wanted: Callable[[int], bool]) -> Batches:
            asked = model.job.engine.batch_size or (4 if model.plan.hardware.is_cpu else size)
            scorer = HFLM(model.weights, tokenizer=model.spec.tokenizer, batch_size=asked)

            @find_executable_batch_size(starting_batch_size=asked)
            def answer(batch_size: int, chunk: list[Instance]) -> list[Any]:
                scorer.batch_size_per_gpu = batch_size
                with model.weights.register_forward_hook(_refuse_broken_logits):
                    return list(getattr(scorer, kind)(chunk, disable_tqdm=True))

            for number in filter(wanted, range(len(chunks))):
                yield [{"row": number, "out": answer(chunks[number])}]

        identity = {"requests (digest)": digest_of([repr(request.args) for request in requests])}
        results = self._complete(f"lm_eval_{kind}", identity, len(chunks), work)
        return [result for chunk in results for result in chunk]


class _CheckingManager(TaskManager):
    """It checks while lm-eval loads the tasks, since some shuffle their rows by lm-eval's seed."""

    searcher_metric: str | None = None

    def load(self, task_list: Any) -> Any:
        loaded = super().load(task_list)
        if metric := self.searcher_metric:
            _check_metric(metric, loaded["tasks"], loaded["groups"])
        return loaded


def _check_metric(metric: str, tasks: Mapping[str, Task], groups: Collection[str]) -> None:
    """`*` stands where only the results tell the name."""
    patterns = [f"{group}/*" for group in groups]
    for name, task in tasks.items():
        filters = [each["name"] for each in task.get_config("filter_list") or [{"name": "none"}]]
        listed = [f"{name}/{key},{each}" for key in task.aggregation() for each in filters]
        patterns += [each.removesuffix(",none") for each in listed]
        is_stock = type(task) is ConfigurableTask and not task.get_config("process_results")
        if not is_stock or task.OUTPUT_TYPE == "generate_until":  # Its code may add scores.
            patterns += [f"{name}/*,{each}".removesuffix(",none") for each in filters]
    if not any(fnmatch.fnmatchcase(metric, each) or metric == each for each in patterns):
        hint = near_match(metric, patterns) or f" Use one of {', '.join(patterns[:20])}."
        raise UserError(f"searcher.metric: lm-eval's tasks give no {metric}.{hint}")


def score(
    model: InferenceModel,
    tasks: list[str],
    limit: int | None,
    complete: Complete,
    searcher_metric: str | None,
) -> Scored:
    """A `searcher_metric` that the tasks cannot give is refused before they run."""
    named = [task for task in tasks if not Path(task).is_file()]
    manager = _CheckingManager(include_defaults=bool(named))
    manager.searcher_metric = searcher_metric
    for task in set(named) - set(manager.all_tasks):
        hint = near_match(task, manager.all_tasks) or " Check the name or the path."
        raise UserError(f"{_PATH}: lm-eval has no task {task}.{hint}")
    as_chat, has_template = bool(model.job.generation.chat), model.spec.tokenizer.chat_template
    if as_chat and not has_template:
        raise UserError("hyperparameters.generation.chat: the model has no template. Remove it.")
    if has_template and model.job.generation.chat is None:
        log.warning(
            "lm-eval's prompts are plain text, as for most published scores. This is a chat model: "
            "`generation.chat: true` puts them in its template."
        )
    os.environ["DISABLE_MULTIPROC"] = "1"  # Its bootstrap would fork beside a running model.
    try:
        outcome = lm_eval.simple_evaluate(
            _Shared(model, complete),
            tasks=tasks,
            task_manager=manager,
            limit=limit,
            apply_chat_template=as_chat,
            log_samples=False,
            bootstrap_iters=200,
        )
    except (FileNotFoundError, ConnectionError) as error:
        raise UserError(f"{_PATH}: cannot load a task's data: {first_line(error)}") from None
    scored = Scored()
    for task, values in (outcome["results"] if outcome else {}).items():  # The chief has them.
        rows = outcome["n-samples"].get(task, {}).get("effective") or values.get("sample_len", 0)
        for name, value in values.items():
            if isinstance(value, numbers.Real) and "," in name and "_stderr," not in name:
                stderr = values.get(name.replace(",", "_stderr,"))
                half = 1.96 * stderr if isinstance(stderr, float) else math.nan
                score = Score(float(value), float(value) - half, float(value) + half, rows)
                bounds = _bounds(name.partition(",")[0], score.value)
                scored.scores[f"{task}/{name.removesuffix(',none')}"] = score.within(bounds)
    return scored


def _bounds(metric: str, value: float) -> Bounds:
    """Most of lm-eval's other scores are shares, which some tasks give in percent."""
    if metric in _BOUNDS:
        return _BOUNDS[metric]
    if value < 0 or metric.endswith("diff"):
        return UNBOUNDED
    if value <= 1:
        return SHARE
    is_percent = value <= 100 and metric.startswith(("acc", "exact", "em", "f1", "rouge", "bleu"))
    return Bounds(0, 100 if is_percent else math.inf)

"""Tries a job's model, tokenizer, data and arguments, without weights and on a sample of rows."""

import contextlib
import functools
import glob
import itertools
import os
import re
import tempfile
import types
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from determined_llm.callback.searching import RungTracker
from determined_llm.config.deepspeed_config import DeepSpeed
from determined_llm.config.experiment import Experiment
from determined_llm.config.job import TRAINING_TASKS, Job, Source
from determined_llm.config.searcher import Searcher
from determined_llm.data.encoding import Encoder, EncodingConfig
from determined_llm.data.layouts import Layouts
from determined_llm.data.prepared import DROP_REASONS, is_prepared, why_empty
from determined_llm.data.rows import Row
from determined_llm.data.sources import is_on_hub, open_source
from determined_llm.inference.metrics import Metrics
from determined_llm.inference.rows import Input
from determined_llm.models import hardware
from determined_llm.models.adapters import with_new_adapter
from determined_llm.models.configs import fitting_length
from determined_llm.models.loading import ModelSpec
from determined_llm.models.location import (
    checkpoint_behind,
    is_on_master,
    is_tokenizer_alone,
    resolve,
)
from determined_llm.tasks.inputs import encoding_config
from determined_llm.training import arguments
from determined_llm.utils.errors import UserError

_SAMPLE_ROWS = 300
_SAMPLE_TEXT_PIECES = 4
_USUAL_STEPS = 100


def maker_of(path: str) -> Path | None:
    """The experiment file here that would make a run folder which does not exist yet."""
    found = re.fullmatch(r"runs/([\w.-]+)", path)
    if not found or Path(path).exists():
        return None
    files = itertools.chain(Path().glob("*.yaml"), Path().glob("*/*.yaml"))
    return next(
        (f for f in files if f"name: {found[1]}" in f.read_text(errors="replace").splitlines()),
        None,
    )


def sources_of(job: Job) -> Iterator[tuple[str, str, Source]]:
    """Each one's key, default split and settings."""
    for split in ("train", "validation") if job.data else ():
        for name, source in (getattr(job.data, split) or {}).items():
            columns = source.columns or job.dataset.columns
            key = f"hyperparameters.data.{split}" + (f".{name}" if name else "")
            yield key, split, source.model_copy(update={"columns": columns})
    if job.input:
        yield "hyperparameters.input", "test", job.input


def without_gpu_settings(job: Job) -> Job:
    training = {
        k: v for k, v in job.training.items() if k not in ("fp16", "bf16", "tf32", "ddp_backend")
    }
    if "optim" in training:
        training["optim"] = re.sub("^paged_", "", training["optim"]).replace(
            "adamw_32bit", "adamw_torch"
        )
    model = job.base_model
    if model.attention == "flash":
        model = model.model_copy(update={"attention": None})
    return job.model_copy(
        update={"training": training | {"use_cpu": True}, "fp8": False, "model": model}
    )


class Inspector:
    """A search's points mostly share their model and data, so each is looked at once."""

    def __init__(
        self, notes: list[str], searcher: Searcher, experiment: Experiment, local: bool
    ) -> None:
        self._experiment, slots = experiment, experiment.slots
        self._notes, self._searcher, self._slots, self._local = notes, searcher, slots, local
        self._specs: dict[str, ModelSpec | UserError | None] = {}
        self._seen: set[str] = set()

    def steps(self, job: Job) -> Iterator[Callable[[], object]]:
        if self._is_new(job, "model", "lora", "deepspeed", "evaluation"):
            yield functools.partial(self._model, job)
        if self._is_new(job, "model", "data", "input", "generation"):
            for key, split, source in sources_of(job):
                yield functools.partial(self._source, job, key, split, source)
        if job.task in TRAINING_TASKS:
            yield from self._arguments(job)

    def _is_new(self, job: Job, *keys: str) -> bool:
        text = job.model_dump_json(include=set(keys))
        is_new = text not in self._seen
        self._seen.add(text)
        return is_new

    def spec(self, job: Job) -> ModelSpec | None:
        """None for a model that cannot be looked at from here."""
        if job.model is None or job.engine.name == "server":
            return None
        key = job.model.model_dump_json()
        if key not in self._specs:
            try:
                self._specs[key] = self._load(job)
            except UserError as error:
                named = str(error).startswith("hyperparameters") or len(error.problems) > 1
                self._specs[key] = error if named else UserError(f"hyperparameters.model: {error}")
        if isinstance(found := self._specs[key], UserError):
            raise found
        return found

    def _load(self, job: Job) -> ModelSpec | None:
        for name in filter(None, [job.base_model.name, job.base_model.tokenizer]):
            if is_on_master(name):
                if os.environ.get("DET_MASTER"):
                    checkpoint_behind(name)
                self._notes.append(
                    f"The files of {name} are not checked, as that would fetch them."
                )
                return None
            if self._is_elsewhere(name):
                return None
            if maker := maker_of(name):
                self._notes.append(f"{name} is not checked, as it does not exist yet. Run {maker}.")
                return None
        if job.task == "export" and is_tokenizer_alone(str(job.base_model.name)):
            return None
        return ModelSpec.of(job.base_model)

    def _is_elsewhere(self, name: str) -> bool:
        """Whether it is on a mount that this machine lacks."""
        if self._local or not self._experiment.is_mounted(Path(name)) or glob.glob(name):  # noqa: PTH207
            return False
        self._notes.append(f"{name} is not checked, as this machine does not see that mount.")
        return True

    def _model(self, job: Job) -> None:
        other = job.evaluation.against
        if (
            other
            and job.engine.name != "server"
            and not (is_on_master(other) or maker_of(other) or self._is_elsewhere(other))
        ):
            resolve(other)
        if not (spec := self.spec(job)):
            return
        model = spec.without_weights()
        if job.task == "evaluate":
            fitting_length("evaluation.window", job.evaluation.window, spec.config)
        if job.task in TRAINING_TASKS:
            deepspeed = DeepSpeed.of(job)
            spec.check_trainable(job, bool(deepspeed and deepspeed.splits_weights))
        if job.lora is not None and not spec.location.adapter:
            plain = job.model_copy(update={"lora": job.lora | {"init_lora_weights": True}})
            with torch.device("meta"):
                with_new_adapter(model, plain, [])

    def _source(self, job: Job, key: str, split: str, source: Source) -> None:
        if is_on_hub(source.path):
            return self._notes.append(f"{key}: {source.path} is on the Hub, and is not checked.")
        if is_prepared(source) or self._is_elsewhere(source.path):
            return None
        opened, spec = open_source(source, key, split), None
        with contextlib.suppress(UserError):  # The model's own step tells of it.
            spec = self.spec(job)
        if job.task == "infer" or (job.task == "evaluate" and job.evaluation.metrics):
            Input(source, job.generation, True, job.engine.name == "server").count(_SAMPLE_ROWS)
            return None
        layouts = Layouts(source.columns, prefer_text="pretrain" in (job.task, job.prepare_for))
        items = list(itertools.islice(opened.read(layouts.is_header), _SAMPLE_ROWS))
        rows = [item for item in items if isinstance(item, Row)]
        if spec and job.data:
            self._encode(
                key, encoding_config(job, spec), layouts, rows or items[:_SAMPLE_TEXT_PIECES]
            )
        else:
            for row in rows:
                layouts.record(row)

    def _encode(self, key: str, recipe: EncodingConfig, layouts: Layouts, items: list[Any]) -> None:
        encoder = Encoder(recipe, layouts)
        if not list(encoder.encode(items)):
            account = {"counts": +encoder.counts, "first_dropped": encoder.first_dropped}
            raise UserError(f"{key}: it begins with no usable row. {why_empty(account)}")
        for reason, where in encoder.first_dropped.items():
            share = f"{encoder.counts[reason]} of the first {len(items)} rows"
            self._notes.append(f"{key}: {share} are dropped: {DROP_REASONS[reason]} ({where}).")

    def _arguments(self, job: Job) -> Iterator[Callable[[], object]]:
        data = job.dataset
        eval_sets = list(data.validation or (data.train if data.holdout != 0 else []))

        @functools.cache
        def reported() -> dict[str, bool]:
            return arguments.validation_metrics(
                job, eval_sets, Metrics(job.evaluation.metrics).names
            )

        def build() -> None:
            plain = without_gpu_settings(job).model_copy(update={"deepspeed": None})
            plain.training.pop("deepspeed", None)
            steps = job.training.get("max_steps", -1)
            values = arguments.resolve_training(
                plain, max(steps, 0) or _USUAL_STEPS, reported(), not self._local
            )
            with tempfile.TemporaryDirectory() as scratch:
                sizes = arguments.batch_sizes(plain, self._slots, None)
                args = arguments.build_arguments(plain, values, Path(scratch), sizes)
            arguments.own_optimizer(job, args, _USUAL_STEPS, self._slots)
            if self._searcher.max_time and (steps > 0 or self._searcher.time_metric != "batches"):
                state = types.SimpleNamespace(max_steps=steps)
                RungTracker(self._searcher, int).check_length(args, state, None)

        yield lambda: arguments.check_searcher_metric(self._searcher, reported())
        yield build
        if self._local:
            yield lambda: hardware.precision_arguments(job)

"""Tries a job's model, tokenizer, data and arguments, without weights and on a sample of rows."""

import contextlib
import functools
import glob
import itertools
import os
import re
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from determined_llm.callback.searching import RungTracker
from determined_llm.config.data import Source
from determined_llm.config.experiment import Experiment
from determined_llm.config.job import Job, ModelConfig, sources_of, without_deepspeed
from determined_llm.config.parallel import ParallelDims
from determined_llm.config.search import Searcher
from determined_llm.data.reading.layouts import Layouts
from determined_llm.data.reading.prompts import SavedPrompt
from determined_llm.data.reading.rows import Row, TextPiece
from determined_llm.data.reading.sources import is_on_hub, open_source
from determined_llm.data.tokens.accounts import refuse_lost_data, row_remarks, why_empty
from determined_llm.data.tokens.method_rows import method_fields
from determined_llm.data.tokens.uses import is_prepared
from determined_llm.evaluation import judge as judging
from determined_llm.evaluation.cases import Case
from determined_llm.evaluation.metrics import MetricSet
from determined_llm.forward.kernels import tiled_feed_forwards
from determined_llm.inference.engines import vllm
from determined_llm.inference.inputs import Input
from determined_llm.inference.settings import completed, with_files_read
from determined_llm.memory import Shape, add_empty_adapter
from determined_llm.models import location
from determined_llm.models.adapters import unmatched_settings
from determined_llm.models.configs import fitting_length
from determined_llm.models.gguf import Gguf
from determined_llm.models.loading import ModelSpec
from determined_llm.parallel.experts import expert_layers
from determined_llm.plan import Hardware, Plan, make_plan, without_gpu_settings
from determined_llm.preflight.memory import Estimate
from determined_llm.rendering.chat import ChatFormat
from determined_llm.rendering.records import Chat
from determined_llm.storage.buckets import is_out_of_reach
from determined_llm.storage.paths import is_url
from determined_llm.tasks.evaluate import check_searcher_metric
from determined_llm.training.build import build_arguments
from determined_llm.training.frozen import check_frozen
from determined_llm.training.inputs import encoding_config
from determined_llm.training.rollouts.rewards import try_rewards
from determined_llm.utils.errors import UserError, raise_problems

_SAMPLE_ROWS = 300
_SAMPLE_TEXT_PIECES = 4
_USUAL_STEPS = 100
_OF_EXAMPLES = {"model", "data"}


def maker_of(path: str) -> Path | None:
    """The experiment file here that would make a run folder which does not exist yet."""
    found = re.fullmatch(r"runs/([\w.-]+)", path)
    if not found or Path(path).exists():
        return None
    files = itertools.chain(Path().glob("*.yaml"), Path().glob("*/*.yaml"))
    line = f"name: {found[1]}"
    return next((f for f in files if line in f.read_text(errors="replace").splitlines()), None)


class Inspector:
    """A search's points mostly share their model and data, so each is looked at once."""

    def __init__(
        self, notes: list[str], searcher: Searcher, experiment: Experiment, local: bool
    ) -> None:
        self._experiment, self._searcher = experiment, searcher
        self._notes, self._local = notes, local
        self._hardware = (Hardware.detect if local else Hardware.of_cluster)(experiment.slots)
        self._specs: dict[str, ModelSpec | UserError | None] = {}
        self._seen: set[str] = set()
        self._lengths: dict[tuple[str, str], list[int]] = {}
        """Of the examples in the sample of each source, by the job's point and its key."""
        self._first_fields: dict[str, list[dict[str, object]]] = {}
        self.estimates: list[Estimate] = []

    def steps(self, job: Job) -> Iterator[Callable[[], object]]:
        """Each runs even if an earlier one failed."""
        yield lambda: make_plan(job, self._hardware)
        yield lambda: MetricSet(job.evaluation.metrics, in_training=bool(job.spec.method))
        if self._is_new(job, "model", "lora", "deepspeed", "evaluation", "data", "parallel"):
            yield from self._model_steps(job)
        if self._is_new(job, "model", "data", "input", "generation"):
            for key, split, source in sources_of(job):
                yield functools.partial(self._source, job, key, split, source)
        if job.spec.method:
            yield from self._training_steps(job)
        elif "evaluation" in job.spec.optional:
            metric, spec = self._searcher.metric, self._sound_spec(job)
            of_pairs = bool(spec and spec.gives_scores) or (
                not spec and metric in ("accuracy", "margin")
            )
            yield lambda: check_searcher_metric(
                job, metric, MetricSet(job.evaluation.metrics), of_pairs
            )
        if judge := job.evaluation.judge:
            yield lambda: self.spec(judging.job_of(judge))
        if job.engine.spec.starts_server and (spec := self._sound_spec(job)):
            yield lambda: vllm.model_arguments(spec)
        if self._local:  # A cluster's programs and folders cannot be seen from here.
            yield lambda: job.engine.spec.starts_server and vllm.find_program(job.engine)
            yield lambda: job.export.gguf and Gguf(job.export)

    def _is_new(self, job: Job, *keys: str) -> bool:
        text = job.model_dump_json(include=set(keys))
        is_new = text not in self._seen
        self._seen.add(text)
        return is_new

    def spec(self, job: Job) -> ModelSpec | None:
        """None for a model that cannot be looked at from here."""
        model = job.model
        if not model or not job.engine.spec.knows_model or not (model.name or model.tokenizer):
            return None
        key = f"{model.model_dump_json()} {job.rows == 'ranked'}"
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
            if name in self._experiment.awaited and self._is_elsewhere(name):
                return None
            if location.is_on_master(name) or is_url(name):
                if os.environ.get("DET_MASTER"):
                    location.checkpoint_behind(name)
                self._notes.append(
                    f"The files of {name} are not checked, as that would fetch them."
                )
                return None
            if self._is_elsewhere(name):
                return None
            if maker := maker_of(name):
                self._notes.append(f"{name} is not checked, as it does not exist yet. Run {maker}.")
                return None
        if job.spec.takes_tokenizer and location.is_tokenizer_alone(str(job.base_model.name)):
            return None
        return ModelSpec.for_job(job)

    def _is_elsewhere(self, name: str) -> bool:
        """Whether it is yet to be made, or on a mount or in a bucket that is out of reach."""
        if stage := self._experiment.awaited.get(name):
            self._notes.append(f"{name} is not checked, as the stage {stage} makes it.")
            return True
        if is_out_of_reach(name):
            self._notes.append(f"{name} is not checked, as no credentials for it are set here.")
            return True
        if self._local or not self._experiment.is_mounted(Path(name)) or glob.glob(name):  # noqa: PTH207
            return False
        self._notes.append(f"{name} is not checked, as this machine does not see that mount.")
        return True

    def _model_steps(self, job: Job) -> Iterator[Callable[[], object]]:
        other = job.evaluation.against
        is_here = other and not (location.is_on_master(other) or is_url(other) or maker_of(other))
        if is_here and job.engine.spec.knows_model and not self._is_elsewhere(str(other)):
            yield lambda: location.resolve(str(other))
        yield lambda: self.spec(job)
        if not (spec := self._sound_spec(job)):
            return
        max_length = job.data.max_length if job.data else None
        yield spec.without_weights
        yield lambda: fitting_length("evaluation.window", job.evaluation.window, spec.config)
        yield lambda: fitting_length("data.max_length", max_length, spec.config)
        if job.spec.method and not job.base_model.quantization:  # That key has its own messages.
            yield lambda: spec.check_trainable(job, ParallelDims.of(job, 1))
        if job.parallel.expert > 1:
            yield lambda: expert_layers(spec.without_weights(), job.parallel.expert)
        if job.mlp_tile_tokens:
            yield lambda: tiled_feed_forwards(spec.without_weights(), 1)
        if job.lora is not None and not spec.location.adapter:
            yield lambda: raise_problems(
                list(unmatched_settings(add_empty_adapter(spec.without_weights(), job), job))
            )

    def _is_out_of_sight(self, job: Job) -> bool:
        with contextlib.suppress(UserError):
            return bool(job.model and job.engine.spec.knows_model and self.spec(job) is None)
        return False

    def _sound_spec(self, job: Job) -> ModelSpec | None:
        with contextlib.suppress(UserError):  # The model's own step tells of it.
            return self.spec(job)
        return None

    def _source(self, job: Job, key: str, split: str, source: Source) -> None:
        if self._is_elsewhere(source.path) or is_prepared(source):
            return None
        if is_on_hub(source.path):
            return self._notes.append(f"{key}: {source.path} is on the Hub, and is not checked.")
        opened, spec = open_source(source, key, split), self._sound_spec(job)
        template = job.data.prompt_template if job.data else None
        if job.input and not spec and self._is_out_of_sight(job) and not source.columns:
            return self._notes.append(
                f"{key} is not checked, as the model that says how to read it is not here."
            )
        if job.input:
            if not spec and job.generation.choices is True:  # The model's labels are out of sight.
                return None
            job = completed(job, spec)
            source, template = job.input or source, job.generation.prompt_template
            if job.generates or (spec and spec.gives_scores):
                return self._survey_input(job, key, source)
        layouts = Layouts.for_training(source.columns, job.rows, template)
        items = list(itertools.islice(filter(None, opened.read(layouts.is_header)), _SAMPLE_ROWS))
        rows = [item for item in items if isinstance(item, Row)]
        for row in rows:  # Before the model is needed, whose mistakes would hide these.
            read = layouts.read(row, as_pair=job.rows in ("pairs", "ranked"))
            if isinstance(chat := getattr(read.record, "chosen", read.record), Chat):
                fields = method_fields(str(job.rows), layouts, row, read, chat)
                stored = self._first_fields.setdefault(job.model_dump_json(include={"data"}), [])
                stored += [fields] if fields else []
        if job.data and job.rows:
            self._notes += [f"{key}: {line}." for line in layouts.describe()]
        if spec and job.data:
            sample = rows or items[:_SAMPLE_TEXT_PIECES]
            lengths = self._encode(key, job, spec, source, sample)
            self._lengths[job.model_dump_json(include=_OF_EXAMPLES), key] = lengths

    def _survey_input(self, job: Job, key: str, source: Source) -> None:
        generation, served, spec = job.generation, job.engine.spec.is_remote, self._sound_spec(job)
        chat = generation.chat
        if chat is None:
            chat = served or spec is None or bool(spec.tokenizer.chat_template)
        rows = Input(source, generation, chat, served, bool(spec and spec.gives_scores))
        reading = rows.survey(_SAMPLE_ROWS)
        metrics = MetricSet(job.evaluation.metrics)
        reading.check(needs_answers=metrics.needs_references)
        sample = itertools.islice(rows.requests(lambda _: True), reading.rows)
        metrics.check_references([Case.of_request(request) for request in sample])
        self._notes.append(f"{key}: {reading.describe()}")
        if spec and generation.template_arguments:
            ChatFormat(spec.tokenizer, None, generation.template_arguments, section="generation")

    def _encode(
        self, key: str, job: Job, spec: ModelSpec, source: Source, items: Sequence[Row | TextPiece]
    ) -> list[int]:
        """Returns the lengths of the examples, or none if they are full blocks of text."""
        config = encoding_config(job, spec)
        encoder = config.build_encoder(source)
        lengths = [len(example.input_ids) for _, example in encoder.encode(items)]
        if not lengths:
            raise UserError(f"{key}: it begins with no usable row. {why_empty(encoder.account())}")
        refuse_lost_data(key, source, encoder.account(), job.dataset)
        notes, warnings = row_remarks(encoder.account(), "the first ")
        self._notes += [f"{key}: {note}." for note in notes]
        self._notes += [f"{key}: warning: {warning}." for warning in warnings]
        return lengths if config.chat and not encoder.counts["text_characters"] else []

    def _training_steps(self, job: Job) -> Iterator[Callable[[], object]]:
        # The arguments are built here, where there may be no GPU and no process group.
        plain, eval_sets = without_deepspeed(without_gpu_settings(job)), job.expected_eval_sets

        def plan() -> tuple[Plan, dict[str, bool]]:
            plan = make_plan(plain, self._hardware)
            return plan, job.validation_metrics(eval_sets, MetricSet(job.evaluation.metrics).names)

        if job.generation.choices is not True:
            yield lambda: with_files_read(job.generation, SavedPrompt())
        yield lambda: self._check_metric(*plan())
        yield lambda: self._build_arguments(*plan())
        for key, settings in job.frozen_models.items():
            yield functools.partial(self._check_frozen, job, key, settings)
        if job.rewards and self._is_new(job, "rewards", "data"):
            stored = self._first_fields.get(job.model_dump_json(include={"data"}), [])
            first, system = next(iter(stored), None), job.data.system if job.data else None
            yield lambda: self._notes.extend(try_rewards(job.rewards, first, stored, system))
        yield lambda: self._estimate(job)

    def _frozen_spec(self, settings: ModelConfig) -> ModelSpec | None:
        return self.spec(Job(task="infer", model=settings))

    def _check_frozen(self, job: Job, key: str, settings: ModelConfig) -> None:
        try:
            frozen = self._frozen_spec(settings)
        except UserError as error:
            problem = str(error).removeprefix("hyperparameters.model")
            raise UserError(f"hyperparameters.{key}{problem}") from None
        if frozen and (trained := self._sound_spec(job)):
            given = job.data.max_length if job.data else None
            check_frozen(
                key, frozen, trained, fitting_length("data.max_length", given, trained.config)
            )

    def _check_metric(self, plan: Plan, reported: dict[str, bool]) -> None:
        plan.check_searcher_metric(self._searcher, reported)

    def _build_arguments(self, plan: Plan, reported: dict[str, bool]) -> None:
        values = plan.trainer_arguments(plan.max_steps or _USUAL_STEPS, reported, not self._local)
        with tempfile.TemporaryDirectory() as scratch:
            args = build_arguments(plan, values, Path(scratch))
        if self._searcher.max_time and (plan.max_steps or self._searcher.time_metric != "batches"):
            RungTracker(self._searcher, int).check_length(args, plan.max_steps, None)

    def _estimate(self, job: Job) -> None:
        if not (spec := self._sound_spec(job)) or not job.data:
            return
        plan, shape = make_plan(job, self._hardware), Shape(spec, job)
        self._notes += plan.warnings(shape.traits)
        if (
            plan.dims.sequence > 1
            and shape.traits.flat_length < encoding_config(job, spec).max_length
        ):
            raise UserError(
                "hyperparameters.parallel.sequence: this model needs padding. Remove it."
            )
        keys = (key for key, split, _ in sources_of(job) if split == "train")
        point = job.model_dump_json(include=_OF_EXAMPLES)
        samples = [self._lengths.get((point, key), []) for key in keys]
        lengths = list(itertools.chain(*samples)) if all(samples) else []
        frozen = []
        with contextlib.suppress(UserError):  # Their own steps tell of it.
            frozen = list(filter(None, map(self._frozen_spec, job.frozen_models.values())))
        max_length, shapes = encoding_config(job, spec).max_length, list(map(Shape, frozen))
        self.estimates.append(Estimate(plan, shape, max_length, lengths, shapes))

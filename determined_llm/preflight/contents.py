"""Checks a job's model config, tokenizer, data and Trainer arguments, without loading weights.

Only the first rows of the data are read. A `spec` is a `ModelSpec`, which gives a model's config
and tokenizer. It is None if this machine cannot access the model, and the checks that need it are
then skipped.
"""

import functools
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from determined_llm.callback.searching import RungTracker
from determined_llm.config.data import Source
from determined_llm.config.experiment import Experiment
from determined_llm.config.job import Job, without_deepspeed
from determined_llm.config.model import ModelConfig
from determined_llm.config.named_inputs import sources_of
from determined_llm.config.parallel import ParallelDims
from determined_llm.config.search import Searcher
from determined_llm.config.trainer_arguments import check_training_metric
from determined_llm.config.with_pictures import NO_PICTURE_TO_LEARN, problems_with_pictures
from determined_llm.curation.checking import check_screening
from determined_llm.data.reading.endings import is_on_hub
from determined_llm.data.reading.prompts import SavedPrompt
from determined_llm.evaluation.judge import job_of
from determined_llm.evaluation.metrics import MetricSet
from determined_llm.forward.kernels import tiled_feed_forwards
from determined_llm.inference.engines import vllm
from determined_llm.inference.settings import completed, with_files_read
from determined_llm.memory import MemoryEstimate, Shape, add_empty_adapter
from determined_llm.models import names
from determined_llm.models.adapters import unmatched_settings
from determined_llm.models.configs import fitting_length
from determined_llm.models.gguf import Gguf
from determined_llm.models.loading import ModelSpec
from determined_llm.parallel.sharding import expert_layers
from determined_llm.plan import Hardware, Plan, make_plan, without_gpu_settings
from determined_llm.preflight.pictures import PicturesOnCluster
from determined_llm.preflight.rejection import rejection_steps
from determined_llm.preflight.sources import SourceSampler
from determined_llm.preflight.visibility import Visibility
from determined_llm.tasks.evaluate import check_searcher_metric, check_worst
from determined_llm.training.build import build_arguments
from determined_llm.training.frozen import check_frozen
from determined_llm.training.inputs import encoding_config
from determined_llm.training.rollouts.rewards import try_rewards
from determined_llm.utils.errors import UserError, raise_problems

CheckStep = Callable[[], object]
"""One check, which raises `UserError` if it finds a mistake. What it returns is ignored."""

# The run length to assume without `max_steps`. The real length would require reading all the data.
_ASSUMED_STEPS = 100


class Inspector:
    """Produces the checks for each job of an experiment. A search has several jobs to check.

    The checks append informational messages to `notes`. If `local` is true, they assume this
    machine's hardware, and otherwise a cluster's GPUs.
    """

    def __init__(
        self, notes: list[str], searcher: Searcher, experiment: Experiment, *, local: bool
    ) -> None:
        self._notes = notes
        self._searcher = searcher
        self._local = local
        self._experiment = experiment
        slots = experiment.slots
        self._hardware = Hardware.detect(slots) if local else Hardware.of_cluster(slots)
        self._visibility = Visibility(experiment, notes, local=local)
        self._sources = SourceSampler(self._visibility, notes)
        self._seen_settings: set[str] = set()
        self._unreadable: set[str] = set()  # The sources whose pictures only the cluster sees.
        self.estimates: list[MemoryEstimate] = []
        """The memory estimate of each training job whose checks have run."""

    def steps(self, job: Job) -> Iterator[CheckStep]:
        """Yield the checks of `job`, as functions that raise `UserError` on a mistake.

        Call each one before advancing the iterator, and continue even if it fails, since later
        checks use what earlier ones found. Checks of the model or the data are skipped if an
        earlier job had the same settings for them.
        """
        yield lambda: make_plan(job, self._hardware)
        yield lambda: MetricSet(job.evaluation.metrics, in_training=bool(job.spec.method))
        model_keys = ("model", "lora", "deepspeed", "evaluation", "data", "parallel", "images")
        if self._is_first_with(job, *model_keys, "mlp_tile_tokens"):
            yield from self._model_steps(job)
        if self._is_first_with(job, "model", "data", "input", "generation", "agent", "images"):
            for key, split, source in sources_of(job):
                yield from self._source_steps(job, key, split, source)
        if job.curates:
            yield from self._curation_steps(job)
        elif job.spec.method:
            yield from self._training_steps(job)
        elif "evaluation" in job.spec.optional:
            yield lambda: self._check_evaluation_metric(job)
        judge = job.evaluation.judge
        if judge:
            yield lambda: self._visibility.open_model(job_of(judge))
        yield from self._program_steps(job)

    def _is_first_with(self, job: Job, *keys: str) -> bool:
        """Return whether no earlier job had these values for `keys`, and remember the values."""
        settings = job.model_dump_json(include=set(keys))
        is_first = settings not in self._seen_settings
        self._seen_settings.add(settings)
        return is_first

    def _source_steps(self, job: Job, key: str, split: str, source: Source) -> Iterator[CheckStep]:
        if not self._local:
            pictures = PicturesOnCluster(self._visibility, key, split, source)
            if pictures.are_unavailable():
                self._notes.append(f"{key} is not checked, as its pictures cannot be read here.")
                self._unreadable.add(source.path)
                return
            yield lambda: pictures.check(self._experiment)
        # `_check_screening` reads the sources of `curate`, but not as a model would.
        if not job.curates or (job.model and source is job.input):
            yield lambda: self._sources.check(job, key, split, source)

    def _curation_steps(self, job: Job) -> Iterator[CheckStep]:
        is_readable = functools.partial(self._is_readable, job)
        yield lambda: self._check_screening(job, is_readable)
        if job.model:
            yield from rejection_steps(job, self._visibility, self._notes, is_readable)

    def _check_screening(self, job: Job, is_readable: Callable[[str], bool]) -> None:
        if job.model:
            job = completed(job, self._visibility.open_model_or_none(job))
        self._notes += check_screening(job, is_readable)

    def _is_readable(self, job: Job, path: str) -> bool:
        """Return whether a source of a `curate` job can be read on this machine."""
        if is_on_hub(path) or self._visibility.is_unavailable(path) or path in self._unreadable:
            return False
        # The model may say how the rows are read.
        names_columns = bool(job.input and job.input.columns)
        return names_columns or not self._visibility.is_model_unavailable(job)

    def _model_steps(self, job: Job) -> Iterator[CheckStep]:
        other = job.evaluation.against
        if (
            other
            and job.engine.spec.reads_model_files
            and self._visibility.can_find_other_model(other)
        ):
            yield lambda: names.resolve(other)
        yield lambda: self._visibility.open_model(job)
        spec = self._visibility.open_model_or_none(job)
        if not spec:
            return
        yield spec.without_weights
        if spec.pictures and job.images.processor:
            yield spec.pictures.loaded
        yield lambda: fitting_length("evaluation.window", job.evaluation.window, spec.config)
        yield lambda: _max_length(job, spec)
        # Skip quantized models, since the validation of `model.quantization` covers them.
        if job.spec.method and not job.base_model.quantization:
            yield lambda: spec.check_trainable(job, ParallelDims.of(job, 1))
        if job.parallel.expert > 1:
            yield lambda: expert_layers(spec.without_weights(), job.parallel.expert)
        if job.mlp_tile_tokens:
            yield lambda: tiled_feed_forwards(spec.without_weights(), 1)
        if job.lora is not None and not spec.location.adapter:
            yield lambda: _check_lora_targets(job, spec)

    def _program_steps(self, job: Job) -> Iterator[CheckStep]:
        """Yield the checks for the other programs that a job starts: vLLM and llama.cpp."""
        starts_server = job.engine.spec.starts_server
        spec = self._visibility.open_model_or_none(job) if starts_server else None
        if spec:
            yield lambda: vllm.model_arguments(spec)
        if not self._local:  # A cluster's programs and folders cannot be seen from here.
            return
        if starts_server:
            yield lambda: vllm.find_program(job.engine)
        if job.export.gguf:
            yield lambda: self._check_gguf(job)

    def _check_gguf(self, job: Job) -> None:
        gguf = Gguf(job.export)
        spec = self._visibility.open_model_or_none(job)
        if spec:
            gguf.check(spec)

    def _check_evaluation_metric(self, job: Job) -> None:
        metric = self._searcher.metric
        spec = self._visibility.open_model_or_none(job)
        # If the model cannot be opened, guess from the searcher's metric whether it is a reward
        # model.
        is_reward_model = spec.is_reward_model if spec else metric in ("accuracy", "margin")
        check_searcher_metric(
            job, metric, MetricSet(job.evaluation.metrics), is_reward_model=is_reward_model
        )
        check_worst(job, is_reward_model)

    def _training_steps(self, job: Job) -> Iterator[CheckStep]:
        if job.generation.choices is not True:
            yield lambda: with_files_read(job.generation, SavedPrompt())
        yield lambda: self._check_training_metric(job)
        yield lambda: self._check_trainer_arguments(job)
        for key, settings in job.frozen_models.items():
            yield functools.partial(self._check_frozen, job, key, settings)
        if (job.rewards or job.agent) and self._is_first_with(job, "rewards", "agent", "data"):
            yield lambda: self._try_rewards(job)
        yield lambda: self._check_pictures(job)
        yield lambda: self._estimate_memory(job)

    def _check_pictures(self, job: Job) -> None:
        """Refuse the settings that do not suit the sampled rows' pictures, or their having none."""
        if self._sources.picture_load(job).largest:
            raise_problems(problems_with_pictures(job))
        if job.images.train != "none" and self._sources.lacks_training_pictures(job):
            raise UserError(NO_PICTURE_TO_LEARN)

    def _plan_for_this_process(self, job: Job) -> Plan:
        """Return a plan whose Trainer arguments can be built without a GPU or a process group."""
        return make_plan(without_deepspeed(without_gpu_settings(job)), self._hardware)

    def _check_training_metric(self, job: Job) -> None:
        plan = self._plan_for_this_process(job)
        check_training_metric(plan.job, self._searcher, _reported_metrics(job))

    def _check_trainer_arguments(self, job: Job) -> None:
        plan = self._plan_for_this_process(job)
        steps = plan.max_steps or _ASSUMED_STEPS
        values = plan.trainer_arguments(steps, _reported_metrics(job), on_cluster=not self._local)
        with tempfile.TemporaryDirectory() as scratch:
            args = build_arguments(plan, values, Path(scratch))
        is_length_known = plan.max_steps or self._searcher.time_metric != "batches"
        if self._searcher.max_time and is_length_known:
            RungTracker(self._searcher, int).check_length(args, plan.max_steps, None)

    def _check_frozen(self, job: Job, key: str, settings: ModelConfig) -> None:
        """Check that the teacher or reward model at `key` is compatible with the trained model."""
        try:
            frozen = self._visibility.open_frozen_model(settings)
        except UserError as error:
            problem = str(error).removeprefix("hyperparameters.model")
            raise UserError(f"hyperparameters.{key}{problem}") from None
        trained = self._visibility.open_model_or_none(job)
        if frozen and trained:
            added_tokens = job.method_settings.added_tokens
            check_frozen(key, frozen, trained, _max_length(job, trained), added_tokens)

    def _try_rewards(self, job: Job) -> None:
        """Try the GRPO rewards on the sampled rows, and add their remarks to the notes."""
        rows = self._sources.row_fields(job)
        first = rows[0] if rows else None
        system = job.data.system if job.data else None
        spec = self._visibility.open_model_or_none(job) if job.agent and job.data else None
        renderer = encoding_config(job, spec).renderer if spec else None
        self._notes.extend(try_rewards(job.rewards, first, rows, system, job.agent, renderer))

    def _estimate_memory(self, job: Job) -> None:
        spec = self._visibility.open_model_or_none(job)
        if not spec or not job.data:
            return
        plan = make_plan(job, self._hardware)
        shape = Shape(spec, job)
        self._notes += plan.warnings(shape.traits)
        max_length = encoding_config(job, spec).max_length
        if plan.dims.sequence > 1 and shape.traits.flat_length < max_length:
            raise UserError(
                "hyperparameters.parallel.sequence: this model needs padding. Remove it."
            )
        lengths = self._sources.training_lengths(job)
        frozen = self._frozen_shapes(job)
        pictures = self._sources.picture_load(job)
        self.estimates.append(MemoryEstimate(plan, shape, max_length, lengths, frozen, pictures))

    def _frozen_shapes(self, job: Job) -> list[Shape]:
        try:
            specs = list(map(self._visibility.open_frozen_model, job.frozen_models.values()))
        # `_check_frozen` reports this error.
        except UserError:
            return []
        return [Shape(spec) for spec in specs if spec]


def _max_length(job: Job, spec: ModelSpec) -> int:
    """Return the token limit of an example. Raise UserError if it exceeds the model's limit."""
    given = job.data.max_length if job.data else None
    return fitting_length("data.max_length", given, spec.config)


def _check_lora_targets(job: Job, spec: ModelSpec) -> None:
    model = add_empty_adapter(spec.without_weights(), job)
    raise_problems(list(unmatched_settings(model, job)))


def _reported_metrics(job: Job) -> dict[str, bool]:
    """Return the metrics of a training job's validations, each with whether smaller is better."""
    score_names = MetricSet(job.evaluation.metrics).names
    return job.validation_metrics(job.expected_eval_sets, score_names)

"""Checks a job's data sources by reading their first rows, as the job itself would.

A source is one file, folder or data set, and a row is one record of it. A `spec` is the model's
`ModelSpec` (config and tokenizer), or None if the model cannot be opened on this machine.
"""

import itertools
from collections.abc import Sequence

from determined_llm.config.data import Source
from determined_llm.config.job import Job
from determined_llm.config.named_inputs import sources_of
from determined_llm.data.reading.rows import Row, TextPiece
from determined_llm.data.reading.sources import OpenSource, is_on_hub, open_source
from determined_llm.data.tokens.accounts import refuse_lost_data, row_remarks, why_empty
from determined_llm.data.tokens.row_kinds import row_kind
from determined_llm.data.tokens.uses import is_prepared
from determined_llm.evaluation.cases import Case
from determined_llm.evaluation.judge import job_of, refuse_blind_judge
from determined_llm.evaluation.metrics import MetricSet
from determined_llm.inference.agents.rehearsal import rehearse_input
from determined_llm.inference.call_grammar import choice_check
from determined_llm.inference.inputs import Input
from determined_llm.inference.settings import completed, input_split, why_no_pictures
from determined_llm.models.loading import ModelSpec
from determined_llm.models.tower_shape import PictureLoad
from determined_llm.preflight.visibility import Visibility
from determined_llm.rendering.renderer import RenderSettings
from determined_llm.training.inputs import encoding_config
from determined_llm.utils.errors import UserError

SAMPLE_ROWS = 300
_SAMPLE_TEXT_PIECES = 4


class SourceSampler:
    """Checks sources on their first rows, and keeps the lengths and fields for later checks.

    Informational messages, such as how the columns were interpreted, are appended to `notes`.
    `visibility` knows which files and models this machine can reach, and opens the models.
    """

    def __init__(self, visibility: Visibility, notes: list[str]) -> None:
        self._visibility = visibility
        self._notes = notes
        # These are keyed by the JSON of the settings that they depend on, so the jobs of a
        # search share an entry if those settings are equal.
        self._lengths: dict[tuple[str, str], list[int]] = {}
        self._pictures: dict[tuple[str, str], PictureLoad] = {}
        self._without_pictures: set[tuple[str, str]] = set()
        self._fields: dict[str, list[dict[str, object]]] = {}

    def check(self, job: Job, key: str, split: str, source: Source) -> None:
        """Read the first rows of a source, and raise `UserError` if the job could not use them.

        `key`, `split` and `source` are one entry of `sources_of(job)`.

        Sources that are inaccessible, already tokenized or on the Hub are skipped.
        """
        if self._visibility.is_unavailable(source.path) or is_prepared(source):
            return
        if is_on_hub(source.path):
            self._notes.append(f"{key}: {source.path} is on the Hub, and is not checked.")
            return
        opened = open_source(source, key, split)
        spec = self._visibility.open_model_or_none(job)
        if job.input:
            self._check_input(job, key, opened, source, spec)
            return
        template = job.data.prompt_template if job.data else None
        sample = self._read_sample(job, key, opened, source, template)
        if spec and job.data:
            self._lengths[_model_and_data(job), key] = self._encode(job, key, source, spec, sample)

    def training_lengths(self, job: Job) -> list[int]:
        """Return the token counts of the sampled training examples. Call `check` first.

        The list is empty if any training source was skipped, failed or is plain text, since the
        sample would not represent the data.
        """
        lengths = []
        for key, split, _ in sources_of(job):
            if split != "train":
                continue
            source_lengths = self._lengths.get((_model_and_data(job), key))
            if not source_lengths:
                return []
            lengths += source_lengths
        return lengths

    def picture_load(self, job: Job) -> PictureLoad:
        """Return how much of the sampled examples is pictures, at most. Call `check` first."""
        settings = _model_and_data(job)
        loads = [load for (known, _), load in self._pictures.items() if known == settings]
        return PictureLoad.heaviest(loads)

    def lacks_training_pictures(self, job: Job) -> bool:
        """Return whether all training rows were sampled, and none has a picture."""
        keys = [key for key, split, _ in sources_of(job) if split == "train"]
        return (
            bool(keys) and {(_model_and_data(job), key) for key in keys} <= self._without_pictures
        )

    def row_fields(self, job: Job) -> list[dict[str, object]]:
        """Return the non-token fields of each sampled row, such as the columns for GRPO's rewards.

        The list is filled by `check`. Rows without such fields are left out.
        """
        return self._fields.get(job.model_dump_json(include={"data"}), [])

    def _check_input(
        self, job: Job, key: str, opened: OpenSource, source: Source, spec: ModelSpec | None
    ) -> None:
        """Check the `input` of `infer` or `evaluate`, using any settings saved with the model."""
        if self._visibility.is_model_unavailable(job) and not source.columns:
            self._notes.append(
                f"{key} is not checked, as the model that says how to read it is not here."
            )
            return
        # Skip the check, since `choices: true` needs the labels that are saved with the model.
        if not spec and job.generation.choices is True:
            return
        job = completed(job, spec)
        source = job.input or source
        if job.generates or (spec and spec.is_reward_model):
            self._check_prompts(job, key, source, spec)
        else:  # Only perplexity reads it, and does so as training would.
            self._read_sample(job, key, opened, source, job.generation.prompt_template)

    def _check_prompts(self, job: Job, key: str, source: Source, spec: ModelSpec | None) -> None:
        """Check that the first rows give valid requests, with reference answers if needed."""
        generation = job.generation
        is_remote = job.engine.spec.is_remote
        as_chat = True if job.agent else generation.chat
        if as_chat is None:
            as_chat = is_remote or spec is None or bool(spec.tokenizer.chat_template)
        to_score = bool(spec and spec.is_reward_model)
        # With `whole_bodies`, a row in a batch-request format keeps all keys of its request body,
        # as only a remote server can interpret them.
        rows = Input(
            source,
            generation,
            chat=as_chat,
            whole_bodies=is_remote,
            to_score=to_score,
            check=choice_check(job, spec),
            why_no_pictures=why_no_pictures(job, spec),
            split=input_split(job),
        )
        reading = rows.survey(SAMPLE_ROWS)
        metrics = MetricSet(job.evaluation.metrics)
        reading.check(needs_answers=metrics.needs_references)
        # `requests` takes a filter on row indices. Accept every row, up to the number surveyed.
        requests = list(itertools.islice(rows.requests(lambda _: True), reading.rows))
        metrics.check_references([Case.of_request(request) for request in requests])
        judge = job.evaluation.judge
        if judge and self._visibility.open_model_or_none(job_of(judge)):
            refuse_blind_judge(judge, requests)
        if job.has_environment:  # `reset` gets every column.
            reading.unused_columns = []
        self._notes.append(f"{key}: {reading.describe()}")
        # Build a renderer, which raises for arguments that the chat template cannot use.
        if spec and generation.template_arguments:
            spec.renderer(RenderSettings.for_generation(generation))
        if job.agent:
            renderer = spec.renderer(RenderSettings.for_generation(generation)) if spec else None
            self._notes.append(rehearse_input(job, requests, renderer))

    def _read_sample(
        self, job: Job, key: str, opened: OpenSource, source: Source, prompt_template: str | None
    ) -> Sequence[Row | TextPiece]:
        """Parse and return the first rows of a source, or its first pieces if it is plain text.

        The rows' fields are stored for `row_fields`. This needs no model, so a mistake in the model
        does not hide mistakes in the data.
        """
        # `job.rows` holds no data. It names the kind of example, such as "replies" or "pairs".
        kind = row_kind(job.rows)
        layouts = kind.layouts(source.columns, prompt_template)
        # `read` yields None for each item that the source's `fraction` leaves out. Drop those.
        items = list(itertools.islice(filter(None, opened.read(layouts.is_header)), SAMPLE_ROWS))
        rows = [item for item in items if isinstance(item, Row)]
        kept_fields = self._fields.setdefault(job.model_dump_json(include={"data"}), [])
        for row in rows:
            fields = kind.fields(row, kind.read(row, layouts), layouts)
            if fields:
                kept_fields.append(fields)
        if job.data and job.rows:
            self._notes += [f"{key}: {line}." for line in layouts.describe()]
        return rows or items[:_SAMPLE_TEXT_PIECES]

    def _encode(
        self, job: Job, key: str, source: Source, spec: ModelSpec, sample: Sequence[Row | TextPiece]
    ) -> list[int]:
        """Tokenize the sample, and return its examples' lengths, or [] for plain-text blocks.

        Raise `UserError` if no row is usable, or if too much of the data would be lost.
        """
        config = encoding_config(job, spec)
        encoder = config.build_encoder(source)
        examples = [example for _, example in encoder.encode(sample)]
        lengths = [len(example.input_ids) for example in examples]
        self._pictures[_model_and_data(job), key] = PictureLoad.of(examples)
        is_whole_source = len(sample) < SAMPLE_ROWS and all(isinstance(row, Row) for row in sample)
        if is_whole_source and not any(example.media for example in examples):
            self._without_pictures.add((_model_and_data(job), key))
        # The "account" is the encoder's tally of the rows that it read, dropped or changed.
        account = encoder.account()
        if not lengths:
            raise UserError(f"{key}: it begins with no usable row. {why_empty(account)}")
        refuse_lost_data(key, source, account, job.dataset)
        # The prefix makes a message read, for example, "2 of the first 300 rows".
        notes, warnings = row_remarks(account, "the first ")
        self._notes += [f"{key}: {note}." for note in notes]
        self._notes += [f"{key}: warning: {warning}." for warning in warnings]
        # Plain text is split into blocks of a fixed length, so a small sample's lengths would not
        # represent the data.
        is_plain_text = config.renderer is None or encoder.counts["text_characters"]
        return [] if is_plain_text else lengths


def _model_and_data(job: Job) -> str:
    return job.model_dump_json(include={"model", "data", "images"})

"""Computes perplexity by splitting documents into windows that fit the model's context.

A token is "labelled" if it counts toward the loss, which means that its label is not `IGNORE`.
"""

import collections
import dataclasses
import itertools
import math
from collections.abc import Collection, Iterable, Iterator

import numpy as np
import torch
from transformers import PreTrainedTokenizerBase

from determined_llm.batch.parts import RowResult
from determined_llm.batch.sharing import Batches, Wanted
from determined_llm.batch.writers import write_rows
from determined_llm.config.data import TEMPLATE_KEYS, Source
from determined_llm.config.inference import PERPLEXITY_KEYS, Generation
from determined_llm.config.job import Job
from determined_llm.data.pictures import written
from determined_llm.data.reading.layouts import Layouts
from determined_llm.data.reading.rows import Row
from determined_llm.data.reading.sources import open_source
from determined_llm.data.tokens.accounts import row_remarks
from determined_llm.data.tokens.digests import source_identity
from determined_llm.data.tokens.encoding import Encoder, EncodingConfig
from determined_llm.evaluation.intervals import Bounds, Scored, jackknife
from determined_llm.evaluation.row_losses import RowLoss, losses_by_row, worst_table
from determined_llm.evaluation.stages import StageRunner
from determined_llm.forward import Forward
from determined_llm.forward.flat import max_reuse_of
from determined_llm.forward.heads import log_probabilities
from determined_llm.forward.padded import PaddedForward
from determined_llm.forward.picture_proof import prove_pictures
from determined_llm.forward.prefixes import RowSize
from determined_llm.forward.vision import pictures_of, vision_of
from determined_llm.inference.inputs import template_of
from determined_llm.inference.model import InferenceModel
from determined_llm.inference.readings import describe_documents
from determined_llm.inference.requests import NOT_FINITE, broken_model
from determined_llm.inference.scoring_pass import open_scoring_pass
from determined_llm.inference.settings import why_no_pictures
from determined_llm.models.configs import fitting_length
from determined_llm.models.loading import ModelSpec
from determined_llm.records.run_folder import LOSSES_FILE, WORST_ROWS
from determined_llm.rendering.example import Example
from determined_llm.rendering.records import IGNORE
from determined_llm.rendering.renderer import RenderSettings
from determined_llm.utils.console import log
from determined_llm.utils.errors import UserError

_TOKENS_IN_A_CPU_PASS = 1024
_TOKENS_IN_A_GPU_PASS = 4096
_NO_LENGTH_LIMIT = 2**31
_LARGEST_EXPONENT = 700  # `math.exp` overflows soon after it.


def score_input(stages: StageRunner, row_errors: Collection[str] = ()) -> Scored:
    """Return `perplexity`, `loss`, `bits_per_byte` and `tokens` of `stages.model` on its input.

    The windows are divided among the ranks, and their results are stored so that the evaluation can
    resume. Each data row's own loss is written to `losses.jsonl`, and `evaluation.worst` adds a
    table of the highest. All ranks must call it. It raises `UserError` if nothing can be scored.

    `row_errors` are the errors that the job's answers report. See `Documents.row_errors`.
    """
    model = stages.model
    job = model.job
    assert job.input is not None
    size, stride = _window_and_stride(model)
    documents = Documents(job.input, model.spec, job.evaluation.rows, job.generation, row_errors)
    no_pictures = why_no_pictures(job, model.spec)

    def all_windows() -> Iterator[tuple[int | None, Example]]:
        for row, document in documents.with_row_numbers():
            if document.media and no_pictures:
                raise UserError(
                    f"{documents.source.path}, row {row}: it has a picture, and {no_pictures}"
                )
            if document.media and len(document.input_ids) > size:
                raise UserError(
                    f"{documents.source.path}, row {row}: with its pictures it has "
                    f"{len(document.input_ids):,} tokens, and cannot be scored in windows of "
                    f"{size:,}. Raise `evaluation.window`, or lower `images.max_pixels`."
                )
            for window in windows(document, size, stride):
                yield row, window

    def work(wanted: Wanted) -> Batches:
        numbered = ((n, window) for n, (_, window) in enumerate(all_windows()) if wanted(n))
        forward, why_padded = open_scoring_pass(model, size)
        taken = "padded" if isinstance(forward, PaddedForward) else "flat"
        model.note_optimization("forward", taken, why_padded)
        if has_pictures:
            reason = prove_pictures(forward, together=model.runs_in_step)
            model.note_optimization("forward_pictures", "padded" if reason else taken, reason)
        return score_windows(forward, model.spec.tokenizer, numbered)

    if next(documents.opened.whole_texts(), None) is not None:
        _refuse_settings_for_rows(job)
    if not job.evaluation.needs_answers:  # Otherwise the log has described the rows as questions.
        description = describe_documents(documents.opened, documents.layouts(), job.evaluation.rows)
        log.info("%s", description)
    row_of_window = []
    has_pictures = False
    for row, window in all_windows():
        row_of_window.append(row)
        has_pictures |= bool(window.media)
    if not row_of_window:
        raise UserError(f"{job.input.path} has no text or reply to score. Check its columns.")
    identity = {"input": source_identity(documents.opened), "window": size, "stride": stride}
    identity |= job.generation.model_dump(include=PERPLEXITY_KEYS, exclude_defaults=True)
    outputs = stages.complete("windows", identity, len(row_of_window), work)

    scored = _with_intervals(outputs)
    losses = losses_by_row(row_of_window, outputs)
    if losses:
        stages.by_chief(lambda: _save_losses(stages, losses))
    if job.evaluation.worst and model.trial.ranks.is_chief:
        scored.tables[WORST_ROWS] = worst_table(
            losses,
            job.evaluation.worst,
            documents.numbered_rows(),
            documents.layouts(),
            model.spec.tokenizer,
        )
    return scored


def _save_losses(stages: StageRunner, losses: list[RowLoss]) -> None:
    with stages.store.writing(stages.prefix + LOSSES_FILE) as path:
        write_rows(path, (each._asdict() for each in losses))


@dataclasses.dataclass
class Documents:
    """The tokenized documents of `source`, which can be iterated over any number of times.

    A text file is one document, and all its tokens are labelled. A data row is encoded as it is for
    training, but with no length limit. All tokens of a `text` row are labelled, and in a chat only
    the assistant's replies are.
    """

    source: Source
    model: ModelSpec
    """The model whose tokenizer and chat template are used."""
    most_rows: int | None
    """The maximum number of data rows to read, or None for all."""
    settings: Generation
    """The job's `generation`, whose system prompt and templates turn a row into a chat."""
    row_errors: Collection[str] = ()
    """A row with pictures is left out if reading it gives one of these errors. Any other raises."""

    def __post_init__(self) -> None:
        self.opened = open_source(self.source, "hyperparameters.input", "test")
        self._has_warned = False

    def __iter__(self) -> Iterator[Example]:
        return (document for _, document in self.with_row_numbers())

    def with_row_numbers(self) -> Iterator[tuple[int | None, Example]]:
        """Yield each document after the number of its row, which is None for a text file."""
        for document in self._of_text_files():
            yield None, document
        yield from self._of_rows()

    def numbered_rows(self) -> Iterator[tuple[int, Row]]:
        """Yield the rows to score, each after its number from 1 among all the source's rows."""
        is_header = self.layouts().is_header
        numbers: Iterable[int] = itertools.count(1)
        if self.source.fraction != 1:  # The rows that it leaves out have their numbers too.
            items = self.opened.read(is_header, skip_bad=True)
            numbers = (number for number, item in enumerate(items, 1) if item is not None)
        rows = self.opened.rows(is_header, texts=False)
        return itertools.islice(zip(numbers, rows, strict=False), self.most_rows)

    def layouts(self) -> Layouts:
        """Return a new reader of rows, which finds a chat or a text in a row's columns."""
        return Layouts(self.source.columns, prefer_text=False, template=template_of(self.settings))

    def _of_text_files(self) -> Iterator[Example]:
        for text in self.opened.whole_texts():
            tokens = np.array(self.model.tokenizer(text, verbose=False)["input_ids"], np.int32)
            yield Example(input_ids=tokens, labels=tokens)

    def _of_rows(self) -> Iterator[tuple[int, Example]]:
        # The encoder reads ahead, and names an example's row only by its place. These are the
        # numbers and places of the rows that it has read, from the latest example's row on.
        pending: collections.deque[tuple[int, str]] = collections.deque()
        left_out: list[int] = []

        def noted_rows() -> Iterator[Row]:
            previous_place = None
            for number, row in self.numbered_rows():
                if self._is_left_out(row):
                    left_out.append(number)
                    continue
                shares_line = row.where == previous_place
                previous_place = row.where
                place = f"{row.where} (row {number})" if shares_line else row.where
                pending.append((number, place))
                yield row._replace(where=place)

        rows = noted_rows()
        first = next(rows, None)
        if first is None:  # Text files need no chat template, so none is built for them.
            return
        renderer = self.model.renderer(
            RenderSettings.for_generation(self.settings, with_system=True)
        )
        config = EncodingConfig(self.model.tokenizer, renderer, _NO_LENGTH_LIMIT, overlong="drop")
        encoder = Encoder(config, self.layouts())
        for origin, example in encoder.encode(itertools.chain([first], rows)):
            while pending[0][1] != origin.places[0]:
                pending.popleft()
            yield pending[0][0], example
        if not self._has_warned:
            self._has_warned = True
            _, warnings = row_remarks(encoder.account())
            if left_out:
                warnings.append(
                    f"perplexity leaves out {len(left_out):,} row(s) whose pictures cannot be "
                    f"used, such as row {left_out[0]}."
                )
            for warning in warnings:
                log.warning("%s: %s", self.source.path, warning)

    def _is_left_out(self, row: Row) -> bool:
        if not (self.row_errors and written.values_of(row, self.source.columns)):
            return False
        try:
            self.layouts().record(row)
        except UserError as error:
            return str(error) in self.row_errors
        return False


def windows(document: Example, size: int, stride: int) -> Iterator[Example]:
    """Yield the windows of a document, of up to `size` tokens, that start every `stride` tokens.

    Where windows overlap, only the first keeps a token's label, so no token is scored twice. A
    window's first token is never scored, as nothing precedes it. Unlabelled windows are skipped.

    A document with pictures is one window, as a later one would score a reply without its picture.
    """
    if document.media:
        size = stride = len(document.input_ids)
    covered_until = 0
    for start in range(0, len(document.input_ids), stride):
        labels = document.labels[start : start + size].copy()
        labels[: max(covered_until - start, 1)] = IGNORE
        covered_until = start + len(labels)
        if (labels != IGNORE).any():
            yield Example(document.input_ids[start:covered_until], labels, media=document.media)


def score_windows(
    forward: Forward,
    tokenizer: PreTrainedTokenizerBase,
    numbered_windows: Iterable[tuple[int, Example]],
) -> Batches:
    """Run `forward` on `(index, window)` pairs, and yield a list of `RowResult` for each batch.

    Each result has the window's index and one output dict. In it, `loss` is the summed negative
    log-likelihood of the labelled tokens, `tokens` is their number, and `bytes` is the UTF-8 size
    of their text.
    """
    is_cpu = forward.model.device.type == "cpu"
    budget = _TOKENS_IN_A_CPU_PASS if is_cpu else _TOKENS_IN_A_GPU_PASS
    max_reuse = max_reuse_of(forward)
    batch: dict[int, Example] = {}
    size = RowSize()
    previous = None
    for number, window in numbered_windows:
        size = size.extended(window, previous)
        tokens = size.load(max_reuse)
        if isinstance(forward, PaddedForward):
            tokens = (len(batch) + 1) * max(len(x.input_ids) for x in (*batch.values(), window))
        if batch and tokens > budget:
            yield _score_batch(forward, tokenizer, batch)
            batch = {}
            size = RowSize.of([window])
        batch[number] = window
        previous = window
    if batch:
        yield _score_batch(forward, tokenizer, batch)


def summarize(outputs: list[dict[str, float]]) -> dict[str, float]:
    """Combine the window outputs of `score_windows` into overall scores.

    `loss` is the mean per token in nats, `perplexity` is `exp(loss)`, `bits_per_byte` is `total
    loss / ln(2) / total bytes`, and `tokens` is the total.
    """
    loss = sum(output["loss"] for output in outputs)
    tokens = sum(output["tokens"] for output in outputs)
    size = sum(output["bytes"] for output in outputs)
    return {
        "perplexity": math.exp(min(loss / tokens, _LARGEST_EXPONENT)),
        "loss": loss / tokens,
        "bits_per_byte": loss / math.log(2) / max(size, 1),
        "tokens": tokens,
    }


@torch.no_grad()
def _score_batch(
    forward: Forward, tokenizer: PreTrainedTokenizerBase, batch: dict[int, Example]
) -> list[RowResult]:
    targets = [window.labels[window.labels != IGNORE].tolist() for window in batch.values()]
    if pictures := pictures_of(batch.values()):
        vision_of(forward.model).expect(pictures)
    values, _ = forward(list(batch.values()), log_probabilities)
    values_by_window = values.split([len(tokens) for tokens in targets])
    results = []
    for number, tokens, window_values in zip(batch, targets, values_by_window, strict=True):
        loss = -window_values.sum().item()
        if not math.isfinite(loss):
            raise broken_model(f"Cannot score window {number + 1}: {NOT_FINITE}")
        text = tokenizer.decode(
            tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
        output = {"loss": loss, "tokens": len(tokens), "bytes": len(text.encode())}
        results.append(RowResult(number, [output], tokens=len(tokens)))
    return results


def _with_intervals(outputs: list[dict[str, float]]) -> Scored:
    scores = jackknife(lambda numbers: summarize([outputs[n] for n in numbers]), len(outputs))
    scored = Scored(counts={"tokens": scores.pop("tokens").value})
    for name, score in scores.items():
        least = 1 if name == "perplexity" else 0
        scored.scores[name] = score.within(Bounds(least, math.inf))
    return scored


def _window_and_stride(model: InferenceModel) -> tuple[int, int]:
    settings = model.job.evaluation
    size = fitting_length("evaluation.window", settings.window, model.spec.config)
    stride = settings.stride or size
    if stride > size:
        raise UserError(
            f"hyperparameters.evaluation.stride: {stride} would skip text between windows of "
            f"{size}. Use {size} or less."
        )
    return size, stride


def _refuse_settings_for_rows(job: Job) -> None:
    """Raise `UserError` for settings that apply only to data rows. The input has a text file."""
    if job.evaluation.rows:
        raise UserError("hyperparameters.evaluation.rows: a text file has none. Remove it.")
    chat_keys = job.generation.model_fields_set & {"system", *TEMPLATE_KEYS}
    if chat_keys and not (job.evaluation.needs_answers or job.evaluation.lm_eval):
        raise UserError(
            f"hyperparameters.generation.{min(chat_keys)}: a text file is no chat. Remove it."
        )

"""Writes an export's weights, reads them back, and holds them to the model that they came from.

Each model is loaded in its turn, and waits in a file beside the export. So weights pass through
memory a few at a time.
"""

import contextlib
import dataclasses
import mmap
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.nn.functional as F
import xxhash
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from determined_llm.config.job import ModelConfig
from determined_llm.models.bases import other_model
from determined_llm.models.configs import position_limit
from determined_llm.models.loading import CPU, ModelSpec
from determined_llm.models.token_rows import rows_of
from determined_llm.parallel import saving
from determined_llm.parallel.parking import Parking, in_file
from determined_llm.utils.console import log
from determined_llm.utils.errors import UserError, first_line

_PROBE_TEXT = (
    "The parcel left the warehouse on Monday and reached the harbour two days later. Nobody had "
    "ordered it. Inside were a lamp, 12 candles and a note: please return these by Friday. "
    "What should we do? First, write to the sender. Then wait a week, and count the candles again."
)
_PROBE_TOKENS, _PROBED_ROWS = 64, 4
_NOISE_FACTOR = 4
_LEAST_TOLERANCE = 1e-4
_QUANTIZED_PRECISION = 2.0**-6  # Their kernels round the activations, too.
_GGUF_HEADER_BYTES = 2**26


def write_proved(
    spec: ModelSpec, folder: Path, whole: saving.Whole
) -> tuple[PreTrainedConfig, list[str]]:
    """Write the plain model and its tokenizer. Return its config, and notes on what changed."""
    dtype = getattr(torch, spec.settings.dtype or "float32")
    with _parked(folder):
        model = _plain(spec, dtype)
        saving.save_model(model, folder, whole)
        config, written = model.config, _digests(model)
        del model
    spec.tokenizer.save_pretrained(folder)
    with _parked(folder):
        source = _Source(spec, dtype)
    if spec.location.adapter and dtype != torch.float32:  # Its rounding could hide a wrong merge.
        with _parked(folder):
            source.require_close(_plain(spec, torch.float32), torch.float32)
    with _parked(folder):
        exported = _read_back(spec, folder, written, source, dtype)
    notes = (
        [source.describe_change(exported)] if spec.location.adapter or spec.settings.dtype else []
    )
    if spec.settings.dtype:
        with _parked(folder):
            notes += source.describe_survival(exported)
    for note in notes:
        print(note, flush=True)
    return config, notes


@contextlib.contextmanager
def _parked(folder: Path) -> Iterator[None]:
    with tempfile.TemporaryFile(dir=folder) as spare, Parking(in_file(spare)).loading():  # noqa: SIM117
        with torch.no_grad():
            yield


def _plain(spec: ModelSpec, dtype: torch.dtype) -> PreTrainedModel:
    model = spec.for_use(dtype, CPU, merge=True)
    return spec.merge(model) if hasattr(model, "peft_config") else model  # That says why not.


def _digests(model: PreTrainedModel) -> dict[str, int]:
    """They are of the values, whichever type holds them."""
    return {
        name: xxhash.xxh3_64_intdigest(weight.to(torch.float32, copy=True).contiguous().numpy())
        for name, weight in model.state_dict().items()
    }


def _read_back(
    spec: ModelSpec, folder: Path, written: dict[str, int], source: "_Source", dtype: torch.dtype
) -> torch.Tensor:
    """Return the logits of the export, loaded as any other stored model is."""
    settings = ModelConfig(name=str(folder), trust_remote_code=spec.settings.trust_remote_code)
    try:
        stored = ModelSpec.of(settings)
        model = stored.for_use(torch.float32, CPU, merge=True)
    except UserError as error:
        raise _not_exported(spec, f"what was written does not load: {first_line(error)}") from None
    if _tokenizing(stored) != _tokenizing(spec):
        raise _not_exported(spec, "its tokenizer does not read back as it was written")
    found = _digests(model)
    if changed := [name for name in written if found.get(name) != written[name]]:
        raise _not_exported(spec, f"{changed[0]} does not read back as it was written")
    return source.require_close(model, dtype)


def _tokenizing(spec: ModelSpec) -> tuple[object, ...]:
    tokenizer = spec.tokenizer
    return tokenizer(_PROBE_TEXT)["input_ids"], tokenizer.get_vocab(), tokenizer.chat_template


def _not_exported(spec: ModelSpec, reason: str) -> UserError:
    return UserError(
        f"{spec.settings.name} is not exported, as {reason.rstrip('.')}. `evaluate` and `infer` "
        "take the source as it is."
    )


class _Source:
    """The logits of the model as it was trained, and how far rounding alone can move them."""

    def __init__(self, spec: ModelSpec, dtype: torch.dtype) -> None:
        model = spec.for_use(torch.float32, CPU, merge=False)
        self._spec, self._tokens = spec, _probe(spec, model)
        self._logits = self._run(model)
        self._noise: dict[torch.dtype, float] = {}
        for each in {dtype, torch.float32}:
            precision = _QUANTIZED_PRECISION if spec.quantization else torch.finfo(each).eps
            with _shaken(model, precision):
                self._noise[each] = self._distance(self._run(model))

    def _run(self, model: PreTrainedModel) -> torch.Tensor:
        """Return `(tokens, vocabulary)`. A reward model gives one column, of each token's score."""
        if not self._spec.gives_scores:
            return model(input_ids=self._tokens, use_cache=False).logits[0].float()
        scores: list[torch.Tensor] = []
        with model.score.register_forward_hook(lambda _, __, output: scores.append(output)):
            model(input_ids=self._tokens, use_cache=False)
        return scores[0][0].float()

    def _distance(self, logits: torch.Tensor) -> float:
        """The largest change in a token's logits shows one wrong row among many.

        The median over tokens passes over the few that rounding sends to another expert.
        """
        largest = (logits - self._logits).abs().amax(1)
        return float(largest.median() / self._logits.square().mean().sqrt().clamp(min=1e-6))

    def require_close(self, model: PreTrainedModel, dtype: torch.dtype) -> torch.Tensor:
        """Return the logits of a model whose weights were rounded to `dtype`, or refuse it."""
        logits = self._run(model)
        if not (logits.isfinite().all() and self._logits.isfinite().all()):
            raise UserError(
                f"{self._spec.settings.name} is not exported, as its logits are not finite. "
                "Export an earlier checkpoint, or train it again."
            )
        distance = self._distance(logits)
        allowed = max(_NOISE_FACTOR * self._noise[dtype], _LEAST_TOLERANCE)
        if distance > allowed:
            raise _not_exported(
                self._spec,
                f"the plain model's logits differ from the source's by {distance:.2%}, and "
                f"rounding explains {allowed:.2%}",
            )
        return logits

    def describe_change(self, exported: torch.Tensor) -> str:
        if self._spec.gives_scores:
            return (
                f"The export gives a sample text the score {exported[-1, 0]:.4f}, and its source "
                f"{self._logits[-1, 0]:.4f}."
            )
        targets = self._tokens[0, 1:]
        before, after = (F.cross_entropy(each[:-1], targets) for each in (self._logits, exported))
        agreement = (exported.argmax(1) == self._logits.argmax(1)).float().mean()
        cause = "Merging the adapter" if self._spec.location.adapter else "Exporting"
        return (
            f"{cause} changed the loss by {abs(after / before - 1):.3%} on a built-in text "
            f"({before:.4f} to {after:.4f}), and kept {agreement:.0%} of the predicted tokens."
        )

    def describe_survival(self, exported: torch.Tensor) -> list[str]:
        """Compare what the export's type does to the logits with what the tuning did to them."""
        try:
            untuned = self._run(_base_of(self._spec).for_use(torch.float32, CPU, merge=False))
        except UserError as error:
            log.info("The tuning's effect is not measured: %s", first_line(error))
            return []
        width = min(untuned.shape[1], exported.shape[1])  # Models pad one vocabulary differently.
        base, tuned, kept = (x[:, :width].log_softmax(1) for x in (untuned, self._logits, exported))
        effect = (tuned - base).norm()
        if not effect:
            return []
        share = (1 - (kept - tuned).norm() / effect).clamp(min=0)
        advice = " Export it in float32 to keep all of it." if share < 0.9 else ""
        return [
            f"In {self._spec.settings.dtype}, {share:.1%} of the tuning's effect on that text "
            f"survives.{advice}"
        ]


def _probe(spec: ModelSpec, model: PreTrainedModel) -> torch.Tensor:
    """Tokens with trained rows come first, where every later token depends on them."""
    rows = rows_of(model.get_input_embeddings())
    tokens = rows.tokens[-_PROBED_ROWS:] if rows else []
    tokens += spec.tokenizer(_PROBE_TEXT)["input_ids"]
    length = min(_PROBE_TOKENS, position_limit(spec.config) or _PROBE_TOKENS)
    return torch.tensor([tokens[:length]])


@contextlib.contextmanager
def _shaken(model: PreTrainedModel, precision: float) -> Iterator[None]:
    """Move every layer's output as rounding its weights would."""
    generator = torch.Generator().manual_seed(0)

    def shake(_: object, __: object, output: object) -> object:
        if not isinstance(output, torch.Tensor):
            return output
        return output * (1 + precision * torch.randn(output.shape, generator=generator))

    with contextlib.ExitStack() as hooks:
        for layer in model.modules():
            if isinstance(layer, torch.nn.Linear | torch.nn.Embedding | Conv1D):
                hooks.enter_context(layer.register_forward_hook(shake))
        yield


def _base_of(spec: ModelSpec) -> ModelSpec:
    """Return the model that the tuning began with."""
    if spec.gives_scores:
        raise UserError("a reward model's base gives no scores.")
    if spec.location.adapter:
        return dataclasses.replace(spec, location=dataclasses.replace(spec.location, adapter=None))
    base = ModelSpec.of(other_model(spec.settings, spec, "base", "hyperparameters.model"))
    if base.tokenizer(_PROBE_TEXT)["input_ids"] != spec.tokenizer(_PROBE_TEXT)["input_ids"]:
        raise UserError("its base has another tokenizer.")
    return base


def require_gguf_head(spec: ModelSpec, config: PreTrainedConfig, folder: Path) -> None:
    """For a family that always ties its tables, llama.cpp drops an output layer of its own."""
    was_tied, is_tied = (
        getattr(each.get_text_config(), "tie_word_embeddings", False)
        for each in (spec.config, config)
    )
    if is_tied or not was_tied:
        return
    name = b"output.weight"
    entry = len(name).to_bytes(8, "little") + name  # As the header lists a tensor.
    (file,) = folder.glob("*.gguf")
    with file.open("rb") as opened, mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ) as data:
        if data.find(entry, 0, _GGUF_HEADER_BYTES) < 0:
            raise UserError(
                "hyperparameters.export.gguf: the adapter has untied the output layer from the "
                "embedding, and llama.cpp has no place for it in this family. Remove `gguf`, or "
                "train with `lora.ensure_weight_tying`."
            )

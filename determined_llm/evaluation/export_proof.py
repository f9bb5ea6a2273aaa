"""Writes an exported model, loads it back, and verifies it against the source model.

The models are loaded one at a time and "parked": their weights are offloaded to a temporary file
and enter memory only while they are used. So a model larger than memory can be exported.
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

from determined_llm.config.model import ModelConfig
from determined_llm.evaluation.export_pictures import (
    adapts_a_tower,
    after_a_picture,
    describe_own_limit,
    prepares_pictures_alike,
)
from determined_llm.models.bases import other_model
from determined_llm.models.configs import position_limit
from determined_llm.models.hub import raising_if_hub_busy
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
_PROBE_TOKENS = 64
_PROBED_ROWS = 4
_NOISE_FACTOR = 4
_LEAST_TOLERANCE = 1e-4
_QUANTIZED_PRECISION = 2.0**-6  # Quantized kernels also round the activations.
_GGUF_HEADER_BYTES = 2**26


def write_verified(
    spec: ModelSpec, folder: Path, whole: saving.Whole
) -> tuple[PreTrainedConfig, list[str]]:
    """Write the model, with any adapter merged, its tokenizer and processor, and verify them.

    `whole(name, weight)` returns the full (unsharded) tensor to save for each weight. `UserError`
    is raised unless the written files load again and reproduce the source's logits within rounding
    error.

    Return `(config, notes)`: the exported model's config, and sentences that say how merging or
    rounding changed the model, and what other programs must mind. The notes are also printed.
    """
    dtype = getattr(torch, spec.settings.dtype or "float32")
    with _parked(folder):
        model = _plain(spec, dtype)
        saving.save_model(model, folder, whole)
        config = model.config
        written = _digests(model)
        del model
    spec.tokenizer.save_pretrained(folder)
    with raising_if_hub_busy():
        spec.save_processor(folder)
    with _parked(folder):
        source = _SourceLogits(spec, dtype)
    # Also check the merge in float32, because rounding to `dtype` could hide a wrong merge.
    if spec.location.adapter and dtype != torch.float32:
        with _parked(folder):
            source.require_close(_plain(spec, torch.float32), torch.float32)
    with _parked(folder):
        exported = _read_back(spec, folder, written, source, dtype)
    notes = []
    if spec.location.adapter or spec.settings.dtype:
        notes.append(source.describe_change(exported))
    if spec.settings.dtype:
        with _parked(folder):
            notes += source.describe_survival(exported)
    notes += describe_own_limit(spec)
    for note in notes:
        print(note, flush=True)
    return config, notes


@contextlib.contextmanager
def _parked(folder: Path) -> Iterator[None]:
    with tempfile.TemporaryFile(dir=folder) as spare, Parking(in_file(spare)).loading():  # noqa: SIM117
        with torch.no_grad():
            yield


def _plain(spec: ModelSpec, dtype: torch.dtype) -> PreTrainedModel:
    """Load the model on the CPU, dequantized and with any adapter merged."""
    model = spec.for_inference(dtype, CPU, merge=True)
    # An adapter that is still there could not be merged, and `merge` raises the reason.
    return spec.merge(model) if hasattr(model, "peft_config") else model


def _digests(model: PreTrainedModel) -> dict[str, int]:
    """Return a hash of each weight, computed in float32 so that it does not depend on the dtype."""
    return {
        name: xxhash.xxh3_64_intdigest(weight.to(torch.float32, copy=True).contiguous().numpy())
        for name, weight in model.state_dict().items()
    }


def _read_back(
    spec: ModelSpec,
    folder: Path,
    written: dict[str, int],
    source: "_SourceLogits",
    dtype: torch.dtype,
) -> torch.Tensor:
    """Load the export, verify its tokenizer, weights and logits, and return the logits."""
    settings = ModelConfig(name=str(folder), trust_remote_code=spec.settings.trust_remote_code)
    try:
        stored = ModelSpec.of(settings)
        model = stored.for_inference(torch.float32, CPU, merge=True)
    except UserError as error:
        raise _not_exported(spec, f"what was written does not load: {first_line(error)}") from None
    if _tokenizing(stored) != _tokenizing(spec):
        raise _not_exported(spec, "its tokenizer does not read back as it was written")
    if not prepares_pictures_alike(spec, stored):
        raise _not_exported(spec, "its processor for pictures does not read back as it was written")
    found = _digests(model)
    changed = [name for name in written if found.get(name) != written[name]]
    if changed:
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


class _SourceLogits:
    """The source model's logits on a sample text, and how far rounding alone can move them."""

    def __init__(self, spec: ModelSpec, dtype: torch.dtype) -> None:
        model = spec.for_inference(torch.float32, CPU, merge=False)
        self._spec = spec
        self._tokens = _probe(spec, model)
        self._inputs = {"input_ids": self._tokens}
        if adapts_a_tower(model):  # Merging changes the tower, which text does not pass through.
            self._inputs = after_a_picture(model, self._tokens)
        self._logits = self._run(model)
        self._noise: dict[torch.dtype, float] = {}
        for each in {dtype, torch.float32}:
            precision = _QUANTIZED_PRECISION if spec.quantization else torch.finfo(each).eps
            with _with_rounding_noise(model, precision):
                self._noise[each] = self._distance(self._run(model))

    def _run(self, model: PreTrainedModel) -> torch.Tensor:
        """Return logits of shape `(tokens, vocabulary)`, or `(tokens, 1)` for a reward model."""
        if not self._spec.is_reward_model:
            logits = model(**self._inputs, use_cache=False).logits
            return logits[0, -self._tokens.shape[1] :].float()
        scores: list[torch.Tensor] = []
        with model.score.register_forward_hook(lambda _, __, output: scores.append(output)):
            model(input_ids=self._tokens, use_cache=False)
        return scores[0][0].float()

    def _distance(self, logits: torch.Tensor) -> float:
        """Return `median over tokens of max |logits - source| / RMS(source)`.

        The maximum over the vocabulary exposes a single wrong row of the output layer. The median
        over tokens ignores the few tokens that rounding routes to another expert.
        """
        largest = (logits - self._logits).abs().amax(1)
        return float(largest.median() / self._logits.square().mean().sqrt().clamp(min=1e-6))

    def require_close(self, model: PreTrainedModel, dtype: torch.dtype) -> torch.Tensor:
        """Return the model's logits, or raise `UserError` if they are too far from the source's.

        The tolerance follows from the noise that rounding to `dtype` causes. Logits that are not
        finite are refused too.
        """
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
        """Return a sentence on how the export's logits, `exported`, differ from the source's."""
        if self._spec.is_reward_model:
            return (
                f"The export gives a sample text the score {exported[-1, 0]:.4f}, and its source "
                f"{self._logits[-1, 0]:.4f}."
            )
        targets = self._tokens[0, 1:]
        before = F.cross_entropy(self._logits[:-1], targets)
        after = F.cross_entropy(exported[:-1], targets)
        agreement = (exported.argmax(1) == self._logits.argmax(1)).float().mean()
        cause = "Merging the adapter" if self._spec.location.adapter else "Exporting"
        return (
            f"{cause} changed the loss by {abs(after / before - 1):.3%} on a built-in text "
            f"({before:.4f} to {after:.4f}), and kept {agreement:.0%} of the predicted tokens."
        )

    def describe_survival(self, exported: torch.Tensor) -> list[str]:
        """Return a sentence on how much of the fine-tuning's effect survives the export's dtype.

        The surviving fraction is `1 - norm(exported - tuned) / norm(tuned - base)`, over
        log-probabilities. The sentence is returned in a list, which is empty if the base model
        cannot be loaded or the fine-tuning had no effect.
        """
        try:
            untuned = self._run(_base_of(self._spec).for_inference(torch.float32, CPU, merge=False))
        except UserError as error:
            log.info("The tuning's effect is not measured: %s", first_line(error))
            return []
        width = min(untuned.shape[1], exported.shape[1])  # Vocabulary padding may differ.
        base = untuned[:, :width].log_softmax(1)
        tuned = self._logits[:, :width].log_softmax(1)
        kept = exported[:, :width].log_softmax(1)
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
    """Return the token ids, of shape `(1, tokens)`, on which the models are compared.

    They are a fixed sample text, preceded by a few of the tokens whose embeddings an adapter
    trained. Those come first so that the logits at every later position depend on them.
    """
    rows = rows_of(model.get_input_embeddings())
    tokens = rows.tokens[-_PROBED_ROWS:] if rows else []
    tokens += spec.tokenizer(_PROBE_TEXT)["input_ids"]
    length = min(_PROBE_TOKENS, position_limit(spec.config) or _PROBE_TOKENS)
    return torch.tensor([tokens[:length]])


@contextlib.contextmanager
def _with_rounding_noise(model: PreTrainedModel, precision: float) -> Iterator[None]:
    """Simulate rounding: scale each linear or embedding output by `1 + precision * N(0, 1)`."""
    generator = torch.Generator().manual_seed(0)

    def add_noise(_: object, __: object, output: object) -> object:
        if not isinstance(output, torch.Tensor):
            return output
        return output * (1 + precision * torch.randn(output.shape, generator=generator))

    with contextlib.ExitStack() as hooks:
        for layer in model.modules():
            if isinstance(layer, torch.nn.Linear | torch.nn.Embedding | Conv1D):
                hooks.enter_context(layer.register_forward_hook(add_noise))
        yield


def _base_of(spec: ModelSpec) -> ModelSpec:
    """Return the model that the tuning began with."""
    if spec.is_reward_model:
        raise UserError("a reward model's base gives no scores.")
    if spec.location.adapter:
        return dataclasses.replace(spec, location=dataclasses.replace(spec.location, adapter=None))
    base = ModelSpec.of(other_model(spec.settings, spec, "base", "hyperparameters.model"))
    if base.tokenizer(_PROBE_TEXT)["input_ids"] != spec.tokenizer(_PROBE_TEXT)["input_ids"]:
        raise UserError("its base has another tokenizer.")
    return base


def require_gguf_head(spec: ModelSpec, config: PreTrainedConfig, folder: Path) -> None:
    """Refuse an export whose GGUF file in `folder` has lost the model's output layer.

    Merging an adapter can untie the output layer from the embedding. For a family that always ties
    them, llama.cpp then drops that layer. `spec` is the source, and `config` is the export's.
    """
    was_tied = getattr(spec.config.get_text_config(), "tie_word_embeddings", False)
    is_tied = getattr(config.get_text_config(), "tie_word_embeddings", False)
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

"""Shows the model the pictures of the rows (sequences) that prefill in a forward pass.

A picture matters only while its tokens are computed. After that, the KV cache holds all there is of
it, except in a model whose positions have several axes, as Qwen's do. There a picture takes fewer
positions than tokens, so each later token of its row keeps a `rotary_offset`.
"""

import contextlib
from collections.abc import Iterator, Sequence

import numpy as np
from torch import Tensor
from transformers import PreTrainedModel

from determined_llm.forward.vision import PictureTokens, Vision, vision_of
from determined_llm.inference.engines.local.kv_cache import Context
from determined_llm.rendering.example import Example
from determined_llm.utils.errors import Outage, UserError


class RowPictureError(Exception):
    """A picture of `row` cannot be given to the model. The other rows are not at fault."""

    def __init__(self, row: Context, reason: str) -> None:
        super().__init__(reason)
        self.row = row


def showing_pictures(
    model: PreTrainedModel, decoding: Sequence[Context], prefilling: Sequence[Context]
) -> contextlib.AbstractContextManager[None]:
    """Return the context in which a `Pass` over these rows sees their pictures, if they have any.

    The model's call sets each prefilling row's `rotary_offset`, and may raise `RowPictureError`.
    """
    if not any(row.media for row in prefilling):
        return contextlib.nullcontext()
    vision = vision_of(model)

    # This runs inside the model's `forward`, where sharded weights of the tower are gathered.
    def arrange() -> PictureTokens:
        positions = [row.cached + row.rotary_offset for row in decoding]
        parts = [vision.text(np.array(positions, np.int64))]
        for row in prefilling:
            if row.twin:
                row.rotary_offset = row.twin.rotary_offset
            else:
                parts.append(_uncached_tokens(vision, row))
        return PictureTokens.joined(parts)

    return vision.placing(arrange)


def picture_runs(model: PreTrainedModel, row: Context) -> list[tuple[int, int]]:
    """Return the start and end of each run of picture tokens that the row has yet to compute."""
    if not row.media:
        return []
    runs = vision_of(model).runs(_as_example(row, row.trunk))
    return [(start, end) for start, end in runs if start >= row.cached]


def own_inputs(model: PreTrainedModel, row: Context) -> dict[str, Tensor]:
    """Return what the model's plain pass over a whole row needs besides its token ids.

    Raises `RowPictureError` if a picture cannot be read.
    """
    if not row.media:
        return {}
    vision = vision_of(model)
    example = _as_example(row, len(row.tokens))
    if vision.placeholders(example).sum() < row.tokens.count(vision.processor.token_id):
        raise RowPictureError(row, "a reply holds the token that stands for a picture.")
    with _blaming(row):
        inputs = vision.own_inputs([example])
    return inputs | vision.token_types([example], (1, len(row.tokens)))


def forget_rotary_offset(causal_lm: PreTrainedModel) -> None:
    """Clear the offset that transformers' models keep from their last plain pass with a picture."""
    if hasattr(causal_lm.base_model, "rope_deltas"):
        causal_lm.base_model.rope_deltas = None


def _uncached_tokens(vision: Vision, row: Context) -> PictureTokens:
    """Return the features and positions of a prefilling row's new tokens, with those of a tree."""
    has_axes = vision.text(np.arange(0)).positions is not None
    has_new_picture = bool(row.media) and row.media[-1].end > row.cached
    if not (has_new_picture or (row.media and has_axes)):
        return vision.text(row.positions()[row.cached :])
    with _blaming(row):
        (trunk,) = vision.read([_as_example(row, row.trunk)])
    if trunk.positions is not None:
        row.rotary_offset = int(trunk.positions[1:].max()) + 1 - row.trunk
    tree = vision.text(row.positions()[row.trunk :] + row.rotary_offset)
    return PictureTokens.joined([trunk.only(np.arange(row.cached, row.trunk)), tree])


def _as_example(row: Context, length: int) -> Example:
    return Example.of_prompt(row.tokens[:length])._replace(media=row.media)


@contextlib.contextmanager
def _blaming(row: Context) -> Iterator[None]:
    """Turn a picture's error into one of its row. An outage of storage still ends the job."""
    try:
        yield
    except Outage:
        raise
    except UserError as error:
        raise RowPictureError(row, str(error)) from None

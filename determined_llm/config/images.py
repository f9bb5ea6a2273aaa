"""The config section `images`, which says how a vision-language model is given pictures."""

from typing import Any, Literal

from pydantic import Field

from determined_llm.config.fields import Count, Section

SAVED_KEYS = {"max_pixels", "processor"}
"""The keys that change what a model sees of a picture, and that are therefore saved with it."""


class Images(Section):
    """How pictures are prepared for a model that reads them, and which of its parts learn."""

    max_pixels: Count | None = None
    """A picture with more pixels is scaled down to this many. By default only the limits of the
    model's own processor hold. It is saved with the model."""
    train: Literal["none", "projector", "all"] = "none"
    """What learns besides the language model: nothing, the projector that turns the vision tower's
    output into tokens, or the tower too."""
    processor: dict[str, Any] = Field(default={})
    """Settings of the model's own image processor, such as `do_image_splitting: false`. They are
    saved with the model."""

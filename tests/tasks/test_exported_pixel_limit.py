"""What plain transformers makes of a large picture, for a model exported with `max_pixels`."""

import json

import pytest
import torch
from transformers import AutoProcessor

from determined_llm.config.images import Images
from determined_llm.config.model import ModelConfig
from determined_llm.evaluation.export_proof import write_verified
from determined_llm.models.loading import ModelSpec
from tests.support import vision

LARGE = vision.picture(0, (97, 61))


def spec_of(folder, **images):
    return ModelSpec.of(ModelConfig(name=str(folder)), images=Images(**images))


def export(spec, folder):
    folder.mkdir()
    _, notes = write_verified(spec, folder, lambda _, weight: weight.detach().clone())
    return notes


def pixels_of(spec):
    return int(spec.pictures.inputs(LARGE)["image_grid_thw"].prod()) * 4**2


@pytest.mark.slow
@pytest.mark.parametrize("is_old_form", [pytest.param(False, marks=pytest.mark.long), True])
def test_qwens_exported_processor_holds_the_limit(tmp_path, is_old_form):
    base = vision.save(tmp_path / "base", "qwen2_5_vl")
    if is_old_form:  # As Qwen2.5-VL is published.
        values = json.loads((base / "processor_config.json").read_text())["image_processor"]
        del values["size"]
        values |= {"min_pixels": 256, "max_pixels": 1536}
        (base / "preprocessor_config.json").write_text(json.dumps(values))
        (base / "processor_config.json").unlink()
    spec = spec_of(base, max_pixels=700)
    assert export(spec, tmp_path / "export") == []

    plain = AutoProcessor.from_pretrained(tmp_path / "export")
    expected = vision.plain_inputs(plain, [vision.user_turn("my box")], [LARGE])
    for each in (spec, spec_of(tmp_path / "export")):
        assert torch.equal(each.pictures.inputs(LARGE)["pixel_values"], expected["pixel_values"])
    assert pixels_of(spec) <= 700 < pixels_of(spec_of(base))
    # A later job may lift the saved limit, but not the model's own.
    assert 700 < pixels_of(spec_of(tmp_path / "export", max_pixels=1200)) <= 1200
    assert pixels_of(spec_of(base, max_pixels=5000)) == pixels_of(spec_of(base))


@pytest.mark.slow
def test_an_export_names_a_limit_that_its_processor_cannot_hold(tmp_path):
    base = vision.save(tmp_path / "base", "mistral3")
    (note,) = export(spec_of(base, max_pixels=300), tmp_path / "export")
    assert "at most 300 pixels" in note

"""float16 is never used for a model that overflows in it."""

import dataclasses

import pytest
import torch

from determined_llm.config.model import ModelConfig
from determined_llm.config.validation import validate_job
from determined_llm.models.loading import CPU, ModelSpec
from determined_llm.models.overflow import overflowing_layer
from determined_llm.plan import Hardware, Precision, make_plan
from determined_llm.training.optimizations import open_forward
from determined_llm.utils.errors import UserError
from tests.support import families, tiny

LAYER = "model.layers.1.mlp.down_proj"


@torch.no_grad()
def overflowing_model():
    """Its weights fit in float16, and one layer's output does not."""
    model = families.model("llama")
    model.get_submodule(LAYER).weight.mul_(5e4)
    assert model.get_submodule(LAYER).weight.half().isfinite().all()
    return model


@pytest.mark.parametrize("name", tiny.slow_except(["gpt_oss"], families.FAMILIES))
def test_a_sound_model_passes(name):
    model = families.model(name).half().train()
    assert overflowing_layer(model) is None and model.training


@torch.no_grad()
def test_an_overflow_is_found_although_a_soft_cap_hides_it():
    model = families.model("gemma2", tie_word_embeddings=False)
    model.lm_head.weight.mul_(5e4)
    assert model.half()(torch.arange(9)[None]).logits.isfinite().all()
    assert overflowing_layer(model) == "lm_head"


def test_inference_takes_float32_instead_unless_float16_was_asked_for(tmp_path):
    name = str(tiny.save_model(tmp_path))
    sound = ModelSpec.of(ModelConfig(name=name)).for_answering(torch.float16, CPU)
    assert sound.dtype == torch.float16

    reference = overflowing_model().eval()
    reference.save_pretrained(tmp_path)
    loaded = ModelSpec.of(ModelConfig(name=name)).for_answering(torch.float16, CPU)
    row = torch.arange(9)[None]
    torch.testing.assert_close(loaded(row).logits, reference(row).logits)
    with pytest.raises(UserError, match=f"overflows float16 in {LAYER}. Set `model.dtype`"):
        ModelSpec.of(ModelConfig(name=name, dtype="float16")).for_answering(torch.float16, CPU)


@pytest.mark.parametrize("weights", [torch.float16, torch.float32], ids=["frozen", "trained"])
def test_training_in_fp16_is_refused_with_the_cause(weights):
    job = validate_job({"task": "sft", "model": "any", "data": {"train": "a.txt"}}, {}, 1)
    plan = make_plan(job, Hardware(1))
    on_a_t4 = dataclasses.replace(plan, precision=Precision("fp16", weights))
    with pytest.raises(UserError, match=f"overflows fp16 in {LAYER}. Set `training.fp16: false`"):
        open_forward(on_a_t4, overflowing_model().to(weights), 64, lambda *_: None)
    noted = []
    open_forward(plan, overflowing_model(), 64, lambda *choice: noted.append(choice))
    assert ("forward", "flat", None) in noted

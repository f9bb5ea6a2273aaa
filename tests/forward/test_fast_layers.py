"""The quick linear and LoRA layers, against the model's own."""

import copy

import pytest
import torch
from peft import LoraConfig, get_peft_model

from determined_llm.forward import cpu_layers
from determined_llm.forward.flat_proof import make_flat
from determined_llm.forward.padded import padded_inputs
from determined_llm.models import upstream
from tests.inference.test_local_engine import generated
from tests.support import tiny
from tests.support.passes import flat_loss, random_examples


@pytest.mark.parametrize(
    "lora",
    [None, {}, {"use_rslora": True, "bias": "all"}, {"use_dora": True}, {"lora_dropout": 0.3}],
    ids=str,
)
@pytest.mark.parametrize("architecture", ["llama", "gpt2", "falcon", "gptj"])
def test_loss_gradients_and_tokens_are_the_models_own(monkeypatch, architecture, lora):
    calls, original = [], upstream.onednn_linear
    monkeypatch.setattr(cpu_layers, "prefers_onednn", lambda: True)
    monkeypatch.setattr(upstream, "onednn_linear", lambda *args: calls.append(1) or original(*args))
    reference = tiny.model(architecture, hidden_size=64, initializer_range=0.1)
    if lora is not None:
        settings = LoraConfig(
            target_modules="all-linear",
            init_lora_weights=False,
            fan_in_fan_out=architecture == "gpt2",
            **lora,
        )
        reference = get_peft_model(reference, settings)
    model, examples = copy.deepcopy(reference), random_examples((30, 2, 17))
    assert cpu_layers.speed_up(model)[0]
    assert make_flat(model, 256).reason is None
    if lora and "lora_dropout" in lora:
        assert flat_loss(model, examples) != flat_loss(model, examples)
    losses = [
        flat_loss(model.eval(), examples),
        reference.eval()(**padded_inputs(examples)).loss,
    ]
    gradients = [
        torch.autograd.grad(loss, [weight for weight in each.parameters() if weight.requires_grad])
        for loss, each in zip(losses, (model, reference), strict=True)
    ]
    torch.testing.assert_close(*losses, rtol=0, atol=1e-5)
    torch.testing.assert_close(*gradients, rtol=1e-5, atol=1e-5)
    assert calls and generated(model, [5, 6, 7], 12) == generated(reference, [5, 6, 7], 12)


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "falcon"])
def test_packed_weights_give_the_models_own_logits_within_their_budget(monkeypatch, architecture):
    monkeypatch.setattr(cpu_layers, "prefers_onednn", lambda: True)
    reference = tiny.model(architecture, hidden_size=64, initializer_range=0.1).eval()
    model, ids = copy.deepcopy(reference), torch.arange(5, 45).view(2, -1)
    quick, _ = cpu_layers.speed_up(model)
    assert cpu_layers.pack_weights(model, 64 * 64 * 4) == 1
    assert cpu_layers.pack_weights(model, 1e9) == quick - 1 - 2 * (architecture == "llama")
    with torch.no_grad():
        torch.testing.assert_close(model(ids).logits, reference(ids).logits, rtol=0, atol=1e-5)
    assert generated(model, [5, 6, 7], 12) == generated(reference, [5, 6, 7], 12)


def test_a_model_that_runs_only_under_autocast_keeps_its_layers(monkeypatch):
    monkeypatch.setattr(cpu_layers, "prefers_onednn", lambda: True)
    model = tiny.model("llama", hidden_size=64, tie_word_embeddings=False).bfloat16()
    model.lm_head.float()
    changed, reason = cpu_layers.speed_up(model)
    assert changed == 0 and "dtype" in reason
    assert model.training

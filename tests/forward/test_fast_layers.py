"""The quick linear and LoRA layers, against the model's own."""

import copy

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm

from determined_llm.forward import cpu_layers
from determined_llm.forward.flat_proof import make_flat
from determined_llm.forward.padded import padded_inputs
from determined_llm.models import upstream
from determined_llm.models.traits import is_llama_mlp, is_llama_norm
from tests.inference.test_local_engine import generated
from tests.support import families, tiny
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


def test_many_tokens_take_loras_narrow_products_through_onednn(monkeypatch):
    narrow = []
    original = upstream.onednn_linear

    def watched(rows, weight, bias):
        narrow.append(16 in (len(rows), len(weight)))
        return original(rows, weight, bias)

    monkeypatch.setattr(cpu_layers, "prefers_onednn", lambda: True)
    monkeypatch.setattr(upstream, "onednn_linear", watched)
    torch.manual_seed(0)
    shapes = [(600, 128), (192, 128), (16, 128), (192, 16)]
    rows, weight, down, up = ((torch.randn(shape) / 8).requires_grad_() for shape in shapes)
    ours = cpu_layers._Linear.apply(rows, None, weight.detach(), None, down, up, 0.5)
    expected = rows @ (weight + 0.5 * up @ down).T
    d_output = torch.randn_like(expected) / 8
    gradients = [torch.autograd.grad(x, (rows, down, up), d_output) for x in (ours, expected)]
    torch.testing.assert_close(ours, expected)
    torch.testing.assert_close(*gradients)
    assert sum(narrow) == 4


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


def test_weights_are_packed_on_intels_processors_unless_that_moves_the_logits(monkeypatch):
    monkeypatch.setattr(cpu_layers, "prefers_onednn", lambda: False)
    monkeypatch.setattr(cpu_layers, "_has_avx512", lambda: True)
    reference = tiny.model("llama", hidden_size=64, initializer_range=0.1).eval()
    model = copy.deepcopy(reference)
    own_product = upstream.onednn_linear
    with monkeypatch.context() as faulty:
        faulty.setattr(upstream, "onednn_linear", lambda *args: 1.1 * own_product(*args))
        assert cpu_layers.pack_weights(model, 1e9) == 0

    packed = cpu_layers.pack_weights(model, 1e9)
    ids = torch.arange(5, 45).view(2, -1)
    with torch.no_grad(), torch.profiler.profile() as profile:
        logits = model(ids).logits
    products = [event for event in profile.events() if event.name == "mkldnn::_linear_pointwise"]
    assert len(products) == packed > 0
    torch.testing.assert_close(logits, reference(ids).logits, rtol=0, atol=1e-5)


def test_a_model_that_runs_only_under_autocast_keeps_its_layers(monkeypatch):
    monkeypatch.setattr(cpu_layers, "prefers_onednn", lambda: True)
    model = tiny.model("llama", hidden_size=64, tie_word_embeddings=False).bfloat16()
    model.lm_head.float()
    changed, reason = cpu_layers.speed_up(model)
    assert changed == 0 and "dtype" in reason
    assert model.training


class Renamed(LlamaMLP):
    def forward(self, states):
        gated = self.up_proj(states) * self.act_fn(self.gate_proj(states))
        return self.down_proj(gated)


class Clamped(LlamaMLP):
    def forward(self, x):
        return self.down_proj(self.act_fn(self.gate_proj(x).clamp(max=1e4)) * self.up_proj(x))


class Multiplied(LlamaMLP):
    multiplier = 1.0

    def forward(self, x):
        return LlamaMLP.forward(self, x) * self.multiplier


class Swapped(LlamaMLP):
    def forward(self, x):
        return self.down_proj(self.act_fn(self.up_proj(x)) * self.gate_proj(x))


class DroppedInTraining(LlamaMLP):
    def forward(self, x):
        return torch.nn.functional.dropout(LlamaMLP.forward(self, x), 0.1, self.training)


@pytest.mark.parametrize(
    "kind", [LlamaMLP, Renamed, Clamped, Multiplied, Swapped, DroppedInTraining]
)
def test_a_feed_forward_layer_is_known_by_what_it_computes(kind):
    assert is_llama_mlp(kind(tiny.model().config).eval()) == (kind in (LlamaMLP, Renamed))


def test_a_norm_is_known_by_what_it_computes():
    from transformers.models.olmo2.modeling_olmo2 import Olmo2RMSNorm
    from transformers.models.qwen3.modeling_qwen3 import Qwen3RMSNorm

    assert is_llama_norm(LlamaRMSNorm(8)) and is_llama_norm(Qwen3RMSNorm(8))
    assert not is_llama_norm(Olmo2RMSNorm(8))  # It rounds after its weight, and not before.
    assert not any(map(is_llama_norm, families.model("gemma2").modules()))

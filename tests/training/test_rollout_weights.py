"""Rollouts with the adapter merged into copies of the weights. The reference is peft's own pass."""

import collections

import peft
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from determined_llm.models.forwards import replacing_forwards
from determined_llm.training import rollout_weights
from determined_llm.training.rollout_weights import copied_forwards, has_memory_for, layers_to_copy
from tests.support import tiny
from tests.training.test_methods import job_for

TOKENS = torch.arange(10, 30)[None]


class Counting(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = collections.Counter()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.names[function.__name__] += 1
        return function(*args, **kwargs or {})


def adapted(model, **lora):
    settings = {"r": 4, "target_modules": "all-linear", "init_lora_weights": False} | lora
    return peft.get_peft_model(model, peft.LoraConfig(**settings)).eval()


@torch.no_grad()
def logits_and_operations(model, forwards):
    with replacing_forwards(forwards), Counting() as counting:
        return model(input_ids=TOKENS).logits, counting.names


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_a_merged_adapter_costs_no_operation_and_changes_no_weight(architecture):
    model = tiny.model(architecture).eval()
    without, plain_operations = logits_and_operations(model, {})
    model = adapted(model, use_rslora=True, alpha_pattern={"q_proj": 3, "c_attn": 3})
    before = {name: weight.clone() for name, weight in model.state_dict().items()}
    expected, lora_operations = logits_and_operations(model, {})
    logits, operations = logits_and_operations(model, copied_forwards(layers_to_copy(model)))
    torch.testing.assert_close(logits, expected)
    assert (expected - without).abs().max() > 0.01
    for product in ("mm.default", "addmm.default"):
        assert operations[product] == plain_operations[product]
    assert lora_operations.total() - operations.total() >= 8 * len(layers_to_copy(model))
    assert all(torch.equal(weight, before[name]) for name, weight in model.state_dict().items())
    assert torch.equal(logits_and_operations(model, {})[0], expected)


@pytest.mark.parametrize("lora", [{"use_dora": True}, {"lora_bias": True}])
def test_other_kinds_of_adapter_stay_as_they_are(lora):
    assert layers_to_copy(adapted(tiny.model("gpt2"), **lora)) == []


def test_a_quantized_layer_stays_as_it_is():
    bitsandbytes = pytest.importorskip("bitsandbytes")
    layers = torch.nn.Sequential(bitsandbytes.nn.Linear4bit(64, 64))
    assert layers_to_copy(adapted(layers, target_modules=["0"])) == []


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="It needs oneDNN.")
def test_wide_layers_are_packed_for_onednn_with_or_without_an_adapter(monkeypatch):
    monkeypatch.setattr(rollout_weights, "prefers_onednn", lambda: True)
    layers = torch.nn.Sequential(*(torch.nn.Linear(64, width) for width in (64, 64, 8)))
    model, rows = adapted(layers, target_modules=["0"]), torch.randn(1, 3, 64)
    forwards = copied_forwards(layers_to_copy(model))
    with torch.no_grad(), replacing_forwards(forwards), Counting() as counting:
        output = model(rows)
    assert counting.names["_linear_pointwise.default"] == 2
    torch.testing.assert_close(output, model(rows))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_keeps_an_adapter_that_is_below_its_last_bit(dtype):
    torch.manual_seed(0)
    model = adapted(torch.nn.Sequential(torch.nn.Linear(256, 256, False)), target_modules=["0"])
    (layer,) = layers_to_copy(model.to(dtype))
    weight = layer.weight.data.copy_((1 + torch.rand(256, 256) / 2) * torch.randn(256, 256).sign())
    up = layer.lora_B["default"].float().weight.data
    layer.lora_A["default"].float()
    up *= 0.2 * torch.finfo(dtype).eps / layer.get_delta_weight("default").abs().max()
    delta = layer.get_delta_weight("default")
    assert torch.equal((weight + delta).to(dtype), weight)  # A plain merge would lose all of it.

    def change():
        merged = copied_forwards([layer])[layer](torch.eye(256, dtype=dtype)).T
        return merged.float() - weight.float()

    state = torch.get_rng_state()
    kept = (change() * delta).sum() / delta.square().sum()
    assert float(kept) == pytest.approx(1, abs=0.1)
    assert change().abs().max() <= torch.finfo(dtype).eps
    assert torch.equal(change(), change()) and torch.equal(state, torch.get_rng_state())
    up.zero_()
    assert not change().any()
    up.view(torch.int32).fill_(0x7FFFFFFF)  # The NaN of a GPU.
    assert not change().isfinite().any()


def test_copies_are_made_only_where_half_the_memory_holds_them_and_the_training_state():
    model = adapted(torch.nn.Sequential(torch.nn.Linear(32, 32, False)), target_modules=["0"])
    needed = 4 * (2 * 32 * 32 + 4 * (2 * 4 * 32))
    assert has_memory_for(layers_to_copy(model), model, 2 * needed)
    assert not has_memory_for(layers_to_copy(model), model, 2 * needed - 1)


def leave_no_room():
    rollout_weights._MEMORY_SHARE = 0


@pytest.mark.slow
def test_grpo_under_fsdp2_learns_the_same_as_with_the_adapter_apart(run, tmp_path, wide_model):
    job = [*job_for("grpo", tmp_path, wide_model), "lora.r=4", "training.max_steps=3"]
    run("apart", *job, fault=(leave_no_room,)).ok()
    run("merged", *job, "training.fsdp=true", slots=2).ok()
    apart, merged = (tiny.paths(tmp_path / name) for name in ("apart", "merged"))
    assert apart["rollout_copies"] == 0 and "no room" in apart["fallbacks"]["rollout_copies"]
    assert merged["rollout_copies"] >= 2 * 7 and "rollout_copies" not in merged["fallbacks"]
    for name in ("entropy", "reward", "grad_norm"):
        ours, expected = (dict(tiny.curve(tmp_path / at, name=name)) for at in ("merged", "apart"))
        assert ours == pytest.approx(expected, abs=1e-5, rel=1e-4) and any(expected.values())

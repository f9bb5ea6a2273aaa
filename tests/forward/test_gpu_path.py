"""The branches that a GPU takes, executed without one. Each check also meets a planted fault."""

import contextlib
import functools
import importlib.machinery
import inspect
import sys
import types
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from peft import LoraConfig, get_peft_model
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn.attention import flex_attention, varlen

from determined_llm.forward import attention_kernels, compiling, flat, heads, kernels
from determined_llm.forward.attention import choose_kernels, use_kernel
from determined_llm.forward.attention_layers import AttentionSettings, Reach
from determined_llm.forward.experts import grouped_forwards
from determined_llm.forward.flat import FlatForward
from determined_llm.forward.flat_proof import make_flat
from determined_llm.forward.layout import Layout
from determined_llm.models.forwards import replace_forwards
from determined_llm.models.lora_targets import choose_targets
from determined_llm.rendering.example import Example
from tests.forward.test_families import LENGTHS, assert_same_loss_and_gradients, own_loss
from tests.support import dispatch, families, flash, tiny
from tests.support.passes import flat_loss, random_examples

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")
CPU = torch.device("cpu")


@pytest.fixture
def kernels_on_cpu(monkeypatch):
    monkeypatch.setattr(flex_attention, "_validate_device", lambda *_: None)
    with flash.on_cpu():
        yield


def with_kernels(name, dtype=torch.float32, **options):
    model = families.model(name, **options).eval()
    layers = make_flat(model, 256).layers
    return model, *choose_kernels(model, layers, ("varlen", "flex"), dtype)


@pytest.mark.parametrize(
    ("name", "kernel"),
    [
        *((name, "varlen") for name in ("llama", "gemma4_text", "deepseek_v3", "llama4_text")),
        ("gpt_oss", "flex"),
        ("gemma2", "flex"),
    ],
)
def test_one_attention_call_gives_the_models_own_results(kernels_on_cpu, name, kernel):
    model, used, reason = with_kernels(name)
    assert (used, reason) == ([kernel], None)
    examples, reference = random_examples(LENGTHS), families.model(name).eval()
    losses = flat_loss(model, examples), own_loss(reference, examples)
    assert_same_loss_and_gradients(losses, (model, reference))


@pytest.mark.parametrize("name", ["llama", "gemma3_text", "llama4_text", "gpt_oss"])
def test_one_attention_call_gives_them_with_shared_prefixes_too(kernels_on_cpu, name):
    model, used, _ = with_kernels(name)
    assert "per example" not in used
    examples = random_examples((40, 33, 29, 9, 50, 31))
    # Prefixes shorter and longer than the window, one inside another, and a whole example.
    for number, length in {1: 27, 2: 9, 3: 9, 5: 23}.items():
        ids = examples[number].input_ids
        ids[:length] = examples[number - 1].input_ids[:length]
        examples[number] = Example(ids, ids)
    computed = []
    model.get_input_embeddings().register_forward_pre_hook(
        lambda _, inputs: computed.append(inputs[0].numel())
    )
    reference = families.model(name).eval()
    losses = flat_loss(model, examples, shares_prefixes=True), own_loss(reference, examples)
    assert computed[0] <= sum(len(example.input_ids) for example in examples) - 27 - 23
    assert_same_loss_and_gradients(losses, (model, reference))


@pytest.mark.parametrize("is_deterministic", [False, True])
def test_flash_attn_is_asked_to_be_deterministic_if_torch_is(monkeypatch, is_deterministic):
    package = types.ModuleType("flash_attn")
    package.__spec__ = importlib.machinery.ModuleSpec("flash_attn", None)
    package.flash_attn_varlen_func = mock.Mock(side_effect=lambda query, *_, **__: query)
    monkeypatch.setitem(sys.modules, "flash_attn", package)
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: is_deterministic)
    heads_first = torch.zeros(1, 2, 9, 8)
    settings = AttentionSettings(1.0, Reach())
    attention_kernels.varlen(heads_first, heads_first, heads_first, Layout([4, 5], CPU), settings)
    assert package.flash_attn_varlen_func.call_args.kwargs["deterministic"] is is_deterministic


def test_a_compilers_failure_is_noted_by_its_cause():
    def backend(graph, inputs):
        raise OSError("no working C++ compiler")

    model = families.model("llama")
    reason = compiling.fuse_loss(
        FlatForward(model, CPU), torch.float32, compiling.Compiler({"backend": backend})
    )
    assert reason == "it failed: no working C++ compiler"


def test_varlen_takes_grouped_heads_unasked_in_torch_2_11(kernels_on_cpu, monkeypatch):
    asks = "enable_gqa" in inspect.signature(varlen.varlen_attn).parameters
    grouped = {"enable_gqa": True} if asks else {}

    def older(*arguments, scale, window_size, own=varlen.varlen_attn):
        return own(*arguments, scale=scale, window_size=window_size, **grouped)

    monkeypatch.setattr(varlen, "varlen_attn", older)
    assert with_kernels("llama")[1:] == (["varlen"], None)


def test_a_kernel_that_is_wrong_or_missing_falls_back_with_a_reason(monkeypatch):
    def forgets_the_window(query, key, value, layout, settings):
        settings = settings._replace(reach=Reach())
        return attention_kernels.per_example(query, key, value, layout, settings)

    monkeypatch.setitem(attention_kernels.KERNELS, "flex", forgets_the_window)
    _, used, reason = with_kernels("gemma3_text")
    assert used == ["flex", "per example"]
    assert "varlen: it failed" in reason and "flex: its results differ" in reason


@given(
    st.lists(st.integers(1, 400), min_size=1, max_size=5),
    st.integers(0, 300).flatmap(lambda n: st.sampled_from([Reach(window=n), Reach(chunk=n)])),
)
def test_flex_visits_each_block_that_a_token_sees(lengths, reach):
    """Uncompiled, it ignores these tables, so they are held to torch's own."""
    layout = Layout(lengths, CPU)
    size = -(-sum(lengths) // 128) * 128
    ours = attention_kernels._block_mask(layout, reach, size)
    own = flex_attention.create_block_mask(ours.mask_mod, 1, 1, size, size, device=CPU)
    for kind in ("kv", "full_kv", "q", "full_q"):
        tables = [
            [getattr(m, f"{kind}_{x}")[0, 0] for x in ("num_blocks", "indices")]
            for m in (ours, own)
        ]
        visited = [
            [set(row[:n].tolist()) for n, row in zip(*table, strict=True)] for table in tables
        ]
        assert visited[0] == visited[1]


def with_lora(model, **options):
    torch.manual_seed(0)
    lora = {"task_type": "CAUSAL_LM", "init_lora_weights": False, "r": 4} | options
    return get_peft_model(model, LoraConfig(**lora | choose_targets(model, lora)))


@pytest.mark.parametrize("name", ["mixtral", "gpt_oss", "deepseek_v3"])
@pytest.mark.parametrize("adapt", [with_lora, lambda model: model], ids=["lora", "full"])
def test_grouped_experts_equal_the_plain_ones(name, adapt):
    model, reference = (adapt(families.model(name)) for _ in range(2))
    assert make_flat(model, 256).reason is None and (grouped := grouped_forwards(model))
    assert kernels.install_if_proved(FlatForward(model, CPU), grouped, with_gradients=True) is None
    assert all(module.forward is forward for module, forward in grouped.items())
    examples = random_examples(LENGTHS)
    losses = flat_loss(model, examples), own_loss(reference, examples)
    assert_same_loss_and_gradients(losses, (model, reference))


def test_a_speed_up_with_a_wrong_gradient_is_not_installed():
    model = families.model("llama")
    make_flat(model, 256)
    layer, own = model.model.layers[1].mlp, model.model.layers[1].mlp.forward
    wrong = {layer: lambda hidden: own(hidden.detach())}
    assert "differ" in kernels.install_if_proved(FlatForward(model, CPU), wrong, True)
    assert layer.forward == own


@functools.cache
def on_the_device(name):
    """Proved on the CPU, and then moved. The kernels' own proofs are above."""
    model = with_lora(families.model(name))
    for module in make_flat(model, 256).layers:
        use_kernel(module, attention_kernels.varlen, torch.bfloat16)
    replace_forwards(grouped_forwards(model))
    return model.to(dispatch.META, torch.bfloat16)


def operations_in_a_pass(name, lengths, head=heads.cross_entropy):
    forward, examples = FlatForward(on_the_device(name), dispatch.META), random_examples(lengths)
    forward.model.zero_grad()
    with dispatch.watching() as operations:
        forward(examples, head)[0].sum().backward()
    return operations


@pytest.mark.parametrize("name", [n for n in families.FAMILIES if n not in ("gemma2", "gpt_oss")])
def test_a_pass_reads_nothing_back_and_does_not_grow_with_the_examples(name):
    few, many = (operations_in_a_pass(name, (9, 30) * count) for count in (1, 32))
    assert few.total() == many.total() > 100 and many["_varlen_attn"] <= 4


def reads_its_loss(layer, hidden, targets):
    return heads.cross_entropy(layer, hidden, targets).item()


@pytest.mark.parametrize(
    ("fault", "head", "message"),
    [
        (contextlib.nullcontext(), reads_its_loss, "reads a value back"),
        (
            mock.patch.object(flat, "to_device", lambda x, _: torch.tensor(x)),
            heads.cross_entropy,
            "mixes",
        ),
    ],
)
def test_the_watch_sees_planted_faults(fault, head, message):
    on_the_device("llama")
    with fault, pytest.raises(AssertionError, match=message):
        operations_in_a_pass("llama", (9, 30), head)


def test_the_count_sees_a_loop_over_examples(monkeypatch):
    for layer in on_the_device("llama").base_model.model.model.layers:
        monkeypatch.delitem(vars(layer.self_attn), "proved_kernel")
    few, many = (operations_in_a_pass("llama", (9, 30) * count) for count in (1, 32))
    assert many.total() > 2 * few.total()


@pytest.mark.parametrize("change", [heads.LogitChange(), heads.LogitChange(0.5, 3.0)])
def test_the_loss_that_is_compiled_equals_autograds(change):
    torch.manual_seed(0)
    logits, wanted = (9 * torch.randn(20, 50)).requires_grad_(), torch.randint(50, (20, 1))
    loss = torch.nn.functional.cross_entropy(change(logits), wanted[:, 0], reduction="none")
    expected = loss.detach()[:, None], *torch.autograd.grad(loss.sum(), logits)
    for function in (heads.softmax_loss, heads.softmax_loss_in_place):
        torch.testing.assert_close(function(logits.detach().clone(), wanted, change), expected)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("gemma3_text", marks=pytest.mark.slow),
        pytest.param("qwen3_moe", marks=pytest.mark.long),
    ],
)
def test_nothing_is_compiled_again_after_the_first_step(name):
    torch.compiler.reset()
    model, counter = with_lora(families.model(name)), CompileCounterWithBackend("aot_eager")
    make_flat(model, 256)
    forward, compiler = FlatForward(model, CPU), compiling.Compiler({"backend": counter})
    replace_forwards(grouped_forwards(model))
    assert compiling.fuse_loss(forward, torch.float32, compiler) is None
    blocks = compiling.CompiledBlocks(model, compiler)
    assert kernels.install_if_proved(forward, blocks.forwards, with_gradients=True) is None

    def compilations_after(*batches):
        for lengths in batches:
            forward(random_examples(lengths), heads.cross_entropy)[0].backward()
        return counter.frame_count

    warm = compilations_after(LENGTHS)
    assert warm == compilations_after((5,), (9, 9), np.arange(3, 40), (200, 56)) > 4
    # The planted fault: a block that looks at the length.
    norm = model.base_model.model.model.layers[0].input_layernorm
    norm.forward = lambda x, own=norm.forward: own(x) if x.shape[1] > 50 else own(x) + 0
    assert compilations_after((9,)) < compilations_after((99,))


@pytest.mark.parametrize("name", ["llama", "gpt_oss"])
def test_tiled_feed_forward_layers_keep_less_and_give_the_same(name):
    model, reference = (families.model(name, intermediate_size=256) for _ in range(2))
    make_flat(model, 256), make_flat(reference, 256)
    replace_forwards(kernels.tiled_feed_forwards(model, 16))
    losses, kept = [], []
    for each in (model, reference):
        kept.append(sizes := [])
        with torch.autograd.graph.saved_tensors_hooks(
            lambda x, s=sizes: s.append(x.numel()) or x, lambda x: x
        ):
            losses.append(flat_loss(each, random_examples(LENGTHS)))
    assert sum(kept[0]) < 0.7 * sum(kept[1])
    assert_same_loss_and_gradients(losses, (model, reference))


def test_loading_fetches_no_kernels(tmp_path):
    from determined_llm.config.model import ModelConfig
    from determined_llm.models.loading import ModelSpec

    spec = ModelSpec.of(ModelConfig(name=str(tiny.save_model(tmp_path))))
    assert not spec.for_inference(torch.float32, CPU, merge=True).use_kernels
    assert families.load(tmp_path, "llama").use_kernels  # transformers' default, which would.


@pytest.mark.parametrize(("name", "dtype"), [("llama", torch.bfloat16), ("olmo2", torch.float32)])
def test_the_rotary_embedding_under_autocast_is_the_one_of_half_precision(name, dtype):
    model = tiny.model(name)
    compiling.rotate_in_autocasts_dtype(model)
    inputs = (torch.zeros(1, 3, 8), torch.arange(3)[None])
    assert model.model.rotary_emb(*inputs)[0].dtype == torch.float32
    with torch.autocast("cpu", torch.bfloat16):
        assert model.model.rotary_emb(*inputs)[0].dtype == dtype

"""The Triton kernels of decoding, run in Triton's interpreter and built for four cards."""

import functools
import os
import subprocess
import sys
from unittest import mock

import pytest
import torch

from determined_llm.inference.engines.local import fused_layers
from tests.inference.cuda_standins import as_on_a_gpu
from tests.inference.schedulers import scheduler
from tests.inference.test_local_engine import KINDS, assert_greedy_is_the_plain_pass, family
from tests.support import cuda_code, decoding_kernels, tiny

CPU = torch.device("cpu")


def interpreted(function, *arguments):
    """Call a function of this module in a new process, as Triton reads the variable at import."""
    code = f"import {__name__} as tests; tests.{function.__name__}(*{arguments!r})"
    variables = os.environ | {"TRITON_INTERPRET": "1"}
    command = [sys.executable, "-c", code]
    result = subprocess.run(
        command, env=variables, cwd=tiny.ROOT, capture_output=True, text=True, check=False
    )
    assert result.returncode == 0, result.stderr[-4000:]


def compare_kernels():
    for programs in (1, 24):  # With one split of each row's keys, and with several.
        fused_layers.triton_kernels()._PROGRAMS_THAT_FILL_A_GPU = programs
        decoding_kernels.check_attention(CPU, torch.float32, rows=(3,), longest=300)
    decoding_kernels.check_small_layers(CPU, torch.float32)


@pytest.mark.slow
def test_the_kernels_equal_plain_torch():
    interpreted(compare_kernels)


def decode(*names):
    kernels = fused_layers.triton_kernels()
    kernels._PROGRAMS_THAT_FILL_A_GPU = 1
    functions = ("attend_newest", "rotate", "silu_gated", "store")
    for name in names:
        model = family(name)
        watched = {each: mock.Mock(wraps=getattr(kernels, each)) for each in functions}
        # The stand-in for a CUDA graph replays only torch's own operations.
        with as_on_a_gpu(), mock.patch.object(torch.cuda, "CUDAGraph", None):
            engine = scheduler(model, tiny.tokenizer(), 2)
            assert engine.optimizations["decoding_attention"] == ("triton", None), name
            with mock.patch.multiple(kernels, **watched):
                assert_greedy_is_the_plain_pass(engine, model, 9)
        assert name != "llama" or all(each.called for each in watched.values())


@pytest.mark.parametrize(
    "names",
    [
        pytest.param(["llama", "gemma2", "deepseek_v3"], marks=pytest.mark.slow, id="some"),
        pytest.param(KINDS, marks=pytest.mark.long, id="all"),
    ],
)
def test_families_decode_through_the_kernels(names):
    interpreted(decode, *names)


@pytest.mark.parametrize(
    ("name", "is_fused"), [("llama", True), ("gemma2", True), ("gpt_oss", False), ("cohere", False)]
)
def test_only_llamas_rotary_function_is_replaced(name, is_fused):
    model = tiny.model(name)
    layers = [block.self_attn for block in model.model.layers]
    assert bool(fused_layers.rotary_homes(model, layers)) == is_fused


def test_without_triton_the_flash_kernel_serves_and_the_reason_is_given(tokenizer):
    with as_on_a_gpu():
        engine = scheduler(family("llama"), tokenizer, 2)
    taken, why = engine.optimizations["decoding_attention"]
    assert taken == "flash" and why.startswith("it failed")


@pytest.mark.parametrize(
    "card",
    [
        pytest.param(card, id=card.name, marks=getattr(pytest.mark, mark))
        for card, mark in zip(cuda_code.CARDS, ("long", "long", "slow", "long"), strict=True)
    ],
)
def test_the_kernels_fit_the_card_at_the_published_widths(card):
    kernels = fused_layers.triton_kernels()
    binaries = []

    def build(kernel, *arguments, **options):
        binaries.append(cuda_code.build_kernel(card, kernel, arguments, options))

    kernel_class = type(kernels._attention_kernel)
    with mock.patch.object(
        kernel_class, "__getitem__", lambda own, _: functools.partial(build, own)
    ):
        for name in decoding_kernels.LAYERS:
            kernels.attend_newest(*decoding_kernels.attention_inputs(name, [3], CPU, card.half))
        heads = torch.zeros(3, 12, 80, dtype=card.half)
        kernels.rotate(heads, heads[:, :2], heads[:, 0], heads[:, 0])
        kernels.silu_gated(heads, heads)
        kernels.store(heads, heads, [heads, heads], torch.arange(3))
    attention = [binary for binary in binaries if binary.name == "_attention_kernel"]
    assert len(attention) == len(decoding_kernels.LAYERS)
    assert max(binary.shared_memory for binary in binaries) <= card.shared_memory
    assert card == cuda_code.T4 or all(binary.uses_tensor_cores for binary in attention)

"""The CUDA code of a block, the loss, attention and the experts, built for four cards."""

import contextlib
import os
import subprocess
import sys
from unittest import mock

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.nn.attention import flex_attention

from determined_llm.config.validation import validate_job
from determined_llm.forward import attention_kernels, compiling, expert_kernels, experts, heads
from determined_llm.forward.attention_layers import AttentionSettings, Reach
from determined_llm.forward.flat import FlatForward
from determined_llm.forward.flat_proof import make_flat
from determined_llm.forward.layout import Layout
from determined_llm.models import upstream
from determined_llm.plan import Hardware, make_plan
from tests.support import cuda_code, tiny
from tests.support.cuda_code import A100, CARDS, H100, L4, T4

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:flex_attention called without")]
CPU = torch.device("cpu")


def cards(*in_ci, among=CARDS):
    marks = {card: [] if card in in_ci else pytest.mark.long for card in among}
    return [pytest.param(card, id=card.name, marks=marks[card]) for card in among]


def assert_runs_on(card, codes):
    """Return the binaries of the generated code."""
    assert not cuda_code.has_cpp(codes), "it needs a C++ compiler"
    binaries = cuda_code.build(card, codes)
    assert binaries
    for binary in binaries:
        assert binary.shared_memory <= card.shared_memory, "it exceeds the shared memory"
    return binaries


def code_of_a_block(card, lora):
    """Return the code of each graph of a Llama block, for training and for validation."""
    model = tiny.model(num_hidden_layers=1, hidden_size=128, intermediate_size=256, head_dim=32)
    assert make_flat(model, 256).reason is None
    if lora:
        config = LoraConfig(r=16, target_modules=["q_proj", "down_proj"])
        model = get_peft_model(model.to(card.half), config)
    with cuda_code.generating_for(card) as codes, torch.autocast("cpu", card.half):
        blocks = compiling.CompiledBlocks(model, compiling.Compiler({}))
        flat = FlatForward(model, CPU)
        assert compiling.warm_up(flat, blocks.forwards, 1024, 256, is_checkpointed=True) is None
    assert blocks.count_running() == 1
    return codes[card]


@pytest.mark.long
@pytest.mark.parametrize("lora", [True, False], ids=["lora", "full"])
@pytest.mark.parametrize("card", cards())
def test_a_block(card, lora):
    codes = code_of_a_block(card, lora)
    assert len(assert_runs_on(card, codes)) > 10
    assert any("tangents" in code for code in codes)  # The backward graphs are among them.
    # Products are left to cuBLAS, which uses tensor cores for them unless they are in fp32.
    products = cuda_code.product_types(codes)
    assert len(products) > 15 and set(products) == {str(card.half)}


@pytest.mark.long
def test_the_check_sees_loras_scale_in_cpp_if_floats_are_not_constants(monkeypatch):
    monkeypatch.setattr(upstream, "prepare_compiler", lambda: None)
    with torch._dynamo.config.patch(specialize_float=False):
        assert cuda_code.has_cpp(code_of_a_block(A100, lora=True))


def code_of_the_loss(card, rows, compile_loss):
    logits = torch.zeros(rows, 32000, dtype=card.half)
    targets = torch.zeros(rows, 1, dtype=torch.int64)
    with cuda_code.generating_for(card) as codes:
        compile_loss(heads.softmax_loss)(logits, targets, heads.LogitChange(0.5, 30.0))
    return codes[card]


@pytest.mark.parametrize("card", cards(L4))
def test_the_loss(card):
    codes = code_of_the_loss(card, 7, compiling.Compiler({}).compile_for_rows)
    assert 1 <= len(assert_runs_on(card, codes)) <= 2


@pytest.mark.long
@pytest.mark.parametrize(("method", "are_equal"), [("compile_for_rows", True), ("compile", False)])
def test_the_first_rows_do_not_change_the_losss_kernels(method, are_equal):
    """`compile`, which is tuned for the first input, is the planted fault."""
    compile_loss = getattr(compiling.Compiler({}), method)
    few, many = (code_of_the_loss(H100, rows, compile_loss) for rows in (100, 400))
    assert (cuda_code.kernels_in(few) == cuda_code.kernels_in(many)) == are_equal


def flex_binaries(card, width, cap=None):
    """Return the forward and the backward kernel of FlexAttention, if they fit the card."""
    query = torch.zeros(1, 2, 200, width, dtype=card.half, requires_grad=True)
    key, value = (query[:, :1].detach().clone().requires_grad_() for _ in range(2))
    settings = AttentionSettings(width**-0.5, Reach(window=48), cap)
    uncached = attention_kernels._flex_function.__wrapped__
    with (
        mock.patch.object(flex_attention, "_validate_device"),
        mock.patch.object(attention_kernels, "_shared_memory", return_value=card.shared_memory),
        mock.patch.object(attention_kernels, "_flex_function", uncached),
        cuda_code.generating_for(card) as codes,
    ):
        attention_kernels.flex(query, key, value, Layout([150, 50], CPU), settings)
    binaries = [each for each in assert_runs_on(card, codes[card]) if "_tem_" in each.name]
    assert len(binaries) == 2
    return binaries


@pytest.mark.long
@pytest.mark.parametrize(
    ("width", "cap"), [(64, None), (128, 50.0), (256, 50.0), (512, None)], ids=str
)
@pytest.mark.parametrize("card", cards(among=(A100, L4, H100)))
def test_flex_attention_at_the_published_widths(card, width, cap):
    assert all(binary.uses_tensor_cores for binary in flex_binaries(card, width, cap))


@pytest.mark.long
def test_the_check_sees_that_torchs_own_tiles_do_not_fit(monkeypatch):
    monkeypatch.setattr(attention_kernels, "_flex_tiles", lambda *_: None)
    with pytest.raises(AssertionError, match="exceeds the shared memory"):
        flex_binaries(L4, 256)


@pytest.mark.long
def test_a_t4_is_not_given_flex_attention_as_it_has_no_tensor_cores_there():
    assert not any(binary.uses_tensor_cores for binary in flex_binaries(T4, 64))
    job = validate_job({"task": "sft", "model": "any", "data": {"train": "a.txt"}}, {}, 1)
    t4 = Hardware(1, is_cpu=False, cuda_capability=T4.capability)
    assert "flex" not in make_plan(job, t4).attention_kernels


def test_our_grouped_product_equals_the_plain_one_in_tritons_interpreter():
    program = tiny.ROOT / "tests/support/interpreted_experts.py"
    command = [sys.executable, "-P", program, expert_kernels.__file__]
    variables = os.environ | {"TRITON_INTERPRET": "1"}
    result = subprocess.run(command, env=variables, capture_output=True, text=True, check=False)
    assert result.stdout == "equal\n", result.stderr


@pytest.mark.parametrize("card", cards(L4))
def test_the_experts_get_one_launch_on_tensor_cores_or_torchs_product(card):
    with cuda_code.pretending(card):
        grouped_mm = experts._grouped_mm_for(cuda_code.CUDA, card.half)
    if card in (T4, H100):
        assert grouped_mm is torch.nn.functional.grouped_mm
        return
    binaries = []

    def build(kernel, _):
        return lambda *args, **options: binaries.append(
            cuda_code.build_kernel(card, kernel, args, options)
        )

    rows = torch.zeros(16, 256, dtype=card.half, requires_grad=True)
    ends = torch.full((6,), 16, dtype=torch.int32)
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(expert_kernels, "_test_kernels"))
        kernel_class = type(expert_kernels._product_kernel)
        stack.enter_context(mock.patch.object(kernel_class, "__getitem__", build))
        for outputs in (384, 8):  # An expert's own weights, and LoRA's.
            weights = torch.zeros(6, outputs, 256, dtype=card.half, requires_grad=True)
            grouped_mm(rows, weights.mT, offs=ends).sum().backward()
    assert len(binaries) == 6  # For each: the product, and the gradients of its two factors.
    assert all(binary.uses_tensor_cores for binary in binaries)
    assert max(binary.shared_memory for binary in binaries) <= card.shared_memory

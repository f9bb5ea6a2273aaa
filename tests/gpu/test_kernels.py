"""A GPU's kernels beside the plain pass. On a CPU, `make test-gpu` rehearses these."""

import copy

import numpy as np
import pytest
import torch

from determined_llm.config.inference import Generation
from determined_llm.forward import kernels
from determined_llm.forward.attention import choose_kernels
from determined_llm.forward.attention_kernels import KERNELS, prove_kernel
from determined_llm.forward.attention_layers import AttentionLayer, Reach
from determined_llm.forward.experts import grouped_forwards
from determined_llm.forward.flat import FlatForward
from determined_llm.forward.flat_proof import make_flat
from determined_llm.forward.heads import cross_entropy
from determined_llm.forward.padded import PaddedForward
from determined_llm.forward.probe import gap
from determined_llm.inference.engines import answer_all
from determined_llm.inference.requests import Request
from tests.forward import test_lora_layers
from tests.inference.schedulers import scheduler
from tests.support import decoding_kernels, families
from tests.support.passes import random_examples

pytestmark = pytest.mark.gpu
ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
KINDS = ["llama", "gemma2", "gpt_oss", "qwen3_5_text", "deepseek_v3"]


def model_of(name):
    model = families.model(name, **families.for_kernels(name))
    model.set_attn_implementation("eager")
    return model.to(DEVICE).eval()


@pytest.mark.parametrize("name", KINDS)
def test_a_pass_on_the_kernels_is_the_plain_one_and_never_waits(name):
    model, reference = model_of(name), model_of(name)
    examples, flat = random_examples((30, 7, 200, 64)), FlatForward(model, DEVICE)
    reason, layers = make_flat(model, 256)
    used, why = choose_kernels(model, layers, ("varlen", "flex") if ON_GPU else (), torch.bfloat16)
    assert (reason, why) == (None, None) and ("per example" not in used) == ON_GPU
    with torch.autocast(DEVICE.type, torch.bfloat16):
        if grouped := grouped_forwards(model):
            assert kernels.install_if_proved(flat, grouped, with_gradients=True) is None
        flat(examples, cross_entropy)[0].backward()  # It compiles, and that may wait.
        model.zero_grad()
        if ON_GPU:
            torch.cuda.set_sync_debug_mode("error")
        try:
            (ours := flat(examples, cross_entropy)[0]).backward()
        finally:
            if ON_GPU:
                torch.cuda.set_sync_debug_mode("default")
    (own := PaddedForward(reference, DEVICE)(examples, cross_entropy)[0]).backward()
    found, wanted = (
        torch.cat([w.grad.flatten() for w in m.parameters()]) for m in (model, reference)
    )
    assert ours.item() == pytest.approx(own.item(), rel=0.01)
    assert (found - wanted).norm() < 0.15 * wanted.norm()


@pytest.mark.parametrize("name", families.FAMILIES)
@torch.no_grad()
def test_decoding_with_graphs_gives_the_plain_probabilities(tokenizer, name):
    reference = model_of(name)
    in_bf16 = copy.deepcopy(reference).bfloat16()
    engine = scheduler(in_bf16, tokenizer, 5)
    assert engine.optimizations["decoding"] == ("paged", None)
    assert not ON_GPU or engine.optimizations["decoding_graphs"] == (True, None)
    assert not ON_GPU or engine.optimizations["decoding_attention"] == ("triton", None)
    settings = Generation(max_new_tokens=20, temperature=1, top_p=0.9, logprobs=True)
    requests = (Request(n, list(range(5, 9 + 7 * n)), settings) for n in range(12))
    found, exact, rounded = [], [], []
    for answer in answer_all(engine, list(requests)):
        sample = answer.first
        found += [logprob for _, logprob in sample.token_logprobs]
        row = torch.tensor([answer.request.prompt + sample.tokens], device=DEVICE)
        for model, logprobs in ((reference, exact), (in_bf16, rounded)):
            scores = model(row).logits[0, :-1].float().log_softmax(1).gather(1, row[0, 1:, None])
            logprobs += scores[-len(sample.tokens) :, 0].tolist()
    # How much bf16 rounds depends on the family, so the model's own pass in bf16 is the measure.
    our_error, own_error = (np.abs(np.subtract(each, exact)).mean() for each in (found, rounded))
    print(our_error, own_error)
    assert our_error < 1.5 * own_error < 0.1


@pytest.mark.skipif(not ON_GPU, reason="a CPU has neither kernel")
@pytest.mark.parametrize(
    ("kernel", "layer"),
    [
        pytest.param(
            "varlen", AttentionLayer(Reach(1024), 8, 4, 256, 256, None, False), id="gemma3"
        ),
        pytest.param(
            "varlen", AttentionLayer(Reach(), 16, 16, 192, 128, None, False), id="deepseek"
        ),
        pytest.param("flex", AttentionLayer(Reach(4096), 8, 4, 256, 256, 50.0, False), id="gemma2"),
        pytest.param("flex", AttentionLayer(Reach(), 8, 2, 512, 512, None, False), id="gemma4"),
        pytest.param("flex", AttentionLayer(Reach(128), 64, 8, 64, 64, None, True), id="gpt_oss"),
    ],
)
def test_heads_of_the_published_sizes_have_a_kernel(kernel, layer):
    prove_kernel(KERNELS[kernel], layer, 0.0, torch.bfloat16, DEVICE)


@pytest.mark.skipif(not ON_GPU, reason="a CPU runs it only in Triton's interpreter")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_our_grouped_product_equals_torchs(dtype):
    from determined_llm.forward.expert_kernels import grouped_mm

    torch.manual_seed(0)
    ends = torch.randint(300, (32,)).cumsum(0).to(DEVICE, torch.int32)
    rows = torch.randn(int(ends[-1]), 512, device=DEVICE, dtype=dtype, requires_grad=True)
    weights = torch.randn(32, 768, 512, device=DEVICE, dtype=dtype, requires_grad=True)
    results = []
    for function in (grouped_mm, torch.nn.functional.grouped_mm):
        output = function(rows, weights.mT, offs=ends)
        results.append([output, *torch.autograd.grad(output, (rows, weights), output.sign())])
    assert all(gap(ours, own) < 0.01 for ours, own in zip(*results, strict=True))


@pytest.mark.skipif(not ON_GPU, reason="a CPU runs them only in Triton's interpreter")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_the_kernels_of_decoding_equal_plain_torch(dtype):
    decoding_kernels.check_attention(DEVICE, dtype, rows=(3, 600), longest=3000)
    decoding_kernels.check_small_layers(DEVICE, dtype)


@pytest.mark.parametrize("kind", [None, "nf4"])
def test_our_lora_layers_round_like_pefts(tmp_path, kind):
    if kind:
        pytest.importorskip("bitsandbytes")
    model = test_lora_layers.adapted(tmp_path, kind, DEVICE.type)
    test_lora_layers.assert_as_near_to_fp32_as_pefts(model)

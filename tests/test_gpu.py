"""What only a GPU can show. `make test-gpu` runs these, and on a CPU it rehearses them."""

import copy
import importlib.util

import pytest
import torch

from determined_llm.config.inference_settings import Generation
from determined_llm.forward import kernels
from determined_llm.forward.attention import choose_kernels
from determined_llm.forward.experts import grouped_forwards
from determined_llm.forward.flat import FlatForward
from determined_llm.forward.flat_proof import make_flat
from determined_llm.forward.heads import cross_entropy
from determined_llm.forward.padded import PaddedForward
from determined_llm.inference.engines.local import LocalEngine
from determined_llm.inference.requests import Request
from tests.support import families, faults, tiny
from tests.support.passes import random_examples
from tests.support.processes import detllm
from tests.tasks.test_infer import read

pytestmark = pytest.mark.gpu
ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
KINDS = ["llama", "gemma2", "gpt_oss", "qwen3_5_text", "deepseek_v3"]
# Kernels want heads of at least 16.
WIDER = {
    "deepseek_v3": dict.fromkeys(
        ("qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim", "head_dim"), 16
    )
}


def model_of(name):
    model = families.model(name, **WIDER.get(name, {"head_dim": 32}), initializer_range=0.05)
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


@pytest.mark.parametrize("name", KINDS)
@torch.no_grad()
def test_decoding_with_graphs_gives_the_plain_probabilities(tokenizer, name):
    reference = model_of(name)
    engine = LocalEngine(copy.deepcopy(reference).bfloat16(), tokenizer, 5, 1.0)
    assert engine.paths["decoding"] == ("paged", None)
    assert not ON_GPU or engine.paths["decoding_graphs"] == (True, None)
    settings = Generation(max_new_tokens=20, temperature=1, top_p=0.9, logprobs=True)
    requests = (Request(n, list(range(5, 9 + 7 * n)), settings) for n in range(12))
    for answer in (each for batch in engine.answers(requests) for each in batch):
        row = torch.tensor([answer.request.prompt + answer.tokens], device=DEVICE)
        scores = reference(row).logits[0, :-1].log_softmax(1).gather(1, row[0, 1:, None])
        assert answer.logprob == pytest.approx(scores[-len(answer.tokens) :].sum().item(), abs=0.2)


QUICKLY = "training.torch_compile=false"
JOBS = {
    "default": (
        [],
        {"precision": "bf16", "attention": "varlen", "compiled_blocks": 2, "fused_loss": True},
    ),
    "fp16": ([QUICKLY, "training.fp16=true"], {"precision": "fp16"}),
    "fsdp": ([QUICKLY, "training.fsdp=true"], {"wrapper": "FSDP2"}),
    "bitsandbytes": (
        [QUICKLY, "training.optim=paged_adamw_32bit"],
        {"optimizer": "AdamW (32-bit)"},
    ),
    "torchao": ([QUICKLY, "fp8=true"], {"fp8_layers": 14}),
    "deepspeed": (
        [f"training.deepspeed={tiny.ROOT}/deepspeed_configs/zero3_offload.json"],
        {"zero_stage": 3},
    ),
}


@pytest.mark.parametrize("name", JOBS)
def test_a_job_follows_the_cpus_losses_over_a_pause(run, tmp_path, wide_model, name):
    overrides, expected = JOBS[name]
    if name in ("bitsandbytes", "torchao", "deepspeed") and not importlib.util.find_spec(name):
        pytest.skip(f"{name} is not installed")
    if not ON_GPU and name not in ("default", "fsdp"):
        pytest.skip("a CPU refuses it")
    job = (f"model={wide_model}", "training.learning_rate=1e-3")
    run("cpu", *job, "training.use_cpu=true").ok()
    for fault in (faults.pause_at(3), None):
        run("gpu", *job, *overrides, fault=fault).ok()
    paths = tiny.paths(tmp_path / "gpu")
    assert paths["device"] == DEVICE.type
    assert not ON_GPU or {key: paths[key] for key in expected} == expected, paths["fallbacks"]
    losses = dict(tiny.curve(tmp_path / "cpu"))
    assert dict(tiny.curve(tmp_path / "gpu")) == pytest.approx(losses, abs=0.05)


def test_grpo_and_inference(run, tmp_path, wide_model):
    job = ["task=grpo", "rewards.like.metric=token_f1", "grpo.max_completion_length=8", QUICKLY]
    job += ["lora=true", "searcher={name: single}"]
    job += ["model.quantization=nf4"] * bool(importlib.util.find_spec("bitsandbytes"))
    run("run", f"model.name={wide_model}", *job).ok()
    assert tiny.paths(tmp_path / "run")["shared_prompts"]
    files = ("--input", tmp_path / "valid.jsonl", "--output", tmp_path / "out.jsonl")
    log = detllm("infer", "--model", tmp_path / "run", *files, "--max-new-tokens", 8).ok().stderr
    rows = read(tmp_path / "out.jsonl")
    assert len(rows) == 5 and not any(row.get("error") for row in rows)
    assert "row by row" not in log

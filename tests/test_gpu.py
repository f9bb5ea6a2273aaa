"""What only a GPU can show. `make test-gpu` runs these."""

import pytest
import torch

from tests.parallel.test_deepspeed import using
from tests.support import faults, tiny
from tests.support.processes import detllm

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device"),
]


@pytest.mark.parametrize(
    ("overrides", "phrase"),
    [
        ([], "cuda in bf16"),
        (["training.fp16=true"], "cuda in fp16"),
        (["model.attention=flash"], "padding-free path, which matched"),
        (["training.torch_compile=true"], "Compiling 2 blocks"),
        (["training.optim=paged_adamw_32bit"], "AdamW (32-bit)"),
        (["fp8=true"], "multiply in fp8"),
        (using("zero3_offload"), "ZeRO stage 3"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_follows_the_cpus_losses_over_a_pause(run, tmp_path, wide_model, overrides, phrase):
    if "fp8=true" in overrides:
        pytest.importorskip("torchao")
    job = (f"model={wide_model}", "training.learning_rate=1e-3")
    run("cpu", *job, "training.use_cpu=true").ok()
    for fault in (faults.pause_at(3), None):
        assert phrase in run("gpu", *job, *overrides, fault=fault).ok().stderr
    expected = dict(tiny.curve(tmp_path / "cpu"))
    assert dict(tiny.curve(tmp_path / "gpu")) == pytest.approx(expected, abs=0.05)


def test_qlora_and_inference(run, tmp_path, wide_model):
    run("run", f"model={wide_model}", "lora=true", "model.quantization=nf4").ok()
    files = ("--input", tmp_path / "valid.jsonl", "--output", tmp_path / "out.jsonl")
    log = detllm("infer", "--model", tmp_path / "run", *files, "--max-new-tokens", 8).ok().stderr
    assert "5 rows, of which 0 failed" in log and "row by row" not in log

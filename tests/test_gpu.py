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
    ("overrides", "path", "taken"),
    [
        ([], "precision", "bf16"),
        (["training.fp16=true"], "precision", "fp16"),
        (["model.attention=flash"], "forward", "flat"),
        (["training.torch_compile=true"], "compiled_blocks", 2),
        (["training.optim=paged_adamw_32bit"], "optimizer", "AdamW (32-bit)"),
        (["fp8=true"], "fp8_layers", 14),
        (using("zero3_offload"), "zero_stage", 3),
    ],
    ids=str,
)
def test_follows_the_cpus_losses_over_a_pause(run, tmp_path, wide_model, overrides, path, taken):
    if "fp8=true" in overrides:
        pytest.importorskip("torchao")
    job = (f"model={wide_model}", "training.learning_rate=1e-3")
    run("cpu", *job, "training.use_cpu=true").ok()
    for fault in (faults.pause_at(3), None):
        run("gpu", *job, *overrides, fault=fault).ok()
    paths = tiny.paths(tmp_path / "gpu")
    assert (paths["device"], paths[path]) == ("cuda", taken)
    expected = dict(tiny.curve(tmp_path / "cpu"))
    assert dict(tiny.curve(tmp_path / "gpu")) == pytest.approx(expected, abs=0.05)


def test_qlora_and_inference(run, tmp_path, wide_model):
    run("run", f"model={wide_model}", "lora=true", "model.quantization=nf4").ok()
    files = ("--input", tmp_path / "valid.jsonl", "--output", tmp_path / "out.jsonl")
    log = detllm("infer", "--model", tmp_path / "run", *files, "--max-new-tokens", 8).ok().stderr
    assert "5 rows, of which 0 failed" in log and "row by row" not in log

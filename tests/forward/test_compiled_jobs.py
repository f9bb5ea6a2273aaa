"""Whole jobs that compile as they would on a GPU, with a count of the graphs that really run."""

import collections
import dataclasses
import functools
import json

import pytest
import torch
from torch._functorch.aot_autograd import make_boxed_func
from torch._inductor import compile_fx

from determined_llm import plan
from determined_llm.forward import compiling
from determined_llm.training.trainer import StepTrainer
from tests.support import families, faults, tiny

pytestmark = pytest.mark.slow
SHORT = ["training.max_steps=2", "training.learning_rate=1e-3", "samples=0"]
CHECKPOINTED = "training.activation_checkpointing=true"
LORA, FSDP = "lora.r=4", "training.fsdp=true"


def compile_as_on_a_gpu(path, broken_backward=False):
    """Compile by default, and write to `path` what was compiled and run in each training step.

    Only Inductor's last stage is left out, in which it would generate kernels.
    """
    counts = collections.Counter()
    first_sizes = set()
    steps = []

    def inner_compile(graph, inputs, is_backward=False, **_):
        if is_backward and broken_backward:
            raise OSError("no working C++ compiler")
        kind = "backward" if is_backward else "forward"
        if any("amax" in str(node.target) for node in graph.graph.nodes) and len(inputs) < 5:
            kind = "loss"
        counts[f"new {kind}"] += 1
        sizes = [each.node.hint for each in inputs if isinstance(each, torch.SymInt)]
        if kind != "backward" and sizes:
            first_sizes.add(max(sizes))

        def run(*args):
            counts[kind] += 1
            return graph(*args)

        return make_boxed_func(run)

    def training_step(self, *args, own=StepTrainer.training_step):
        counts.clear()
        loss = own(self, *args)
        steps.append(dict(counts))
        path.write_text(json.dumps({"steps": steps, "sizes": sorted(first_sizes)}))
        return loss

    def plan_for_a_gpu(own=plan.Plan, **fields):
        return dataclasses.replace(own(**fields), fuses_by_default=True)

    compile_fx.compile_fx = functools.partial(compile_fx.compile_fx, inner_compile=inner_compile)
    torch._functorch.config.enable_autograd_cache = False
    StepTrainer.training_step = training_step
    plan.Plan = plan_for_a_gpu


def long(*values, **options):
    return pytest.param(*values, marks=pytest.mark.long, **options)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        long("llama", [LORA, CHECKPOINTED, FSDP], id="lora, checkpointed, fsdp"),
        pytest.param("llama", [CHECKPOINTED], id="checkpointed"),
        long("llama", [], id="full"),
        long("llama", [LORA], id="lora"),
        long("llama", [LORA, CHECKPOINTED], id="lora, checkpointed"),
        long("llama", [FSDP], id="fsdp"),
        long("mixtral", [CHECKPOINTED], id="router loss, checkpointed"),
        long("gemma4_text", [CHECKPOINTED], id="shared keys, checkpointed"),
    ],
)
def test_training_runs_the_graphs_that_run_json_counts(run, tmp_path, name, settings):
    options = {"output_router_logits": True} if name == "mixtral" else {}
    job = [f"model={families.save(tmp_path / 'model', name, **options)}", *SHORT, *settings]
    run("compiled", *job, fault=(compile_as_on_a_gpu, tmp_path / "counts")).ok()
    run("eager", *job).ok()
    expected = dict(tiny.curve(tmp_path / "eager"))
    assert dict(tiny.curve(tmp_path / "compiled")) == pytest.approx(expected, abs=1e-5)

    blocks = 4 if name == "gemma4_text" else 2
    paths = tiny.paths(tmp_path / "compiled")
    assert (paths["compiled_blocks"], paths["fused_loss"], paths["fallbacks"]) == (blocks, True, {})
    observed = json.loads((tmp_path / "counts").read_text())
    print(observed)
    last = observed["steps"][-1]
    assert last["loss"] and last["backward"] >= 2 * blocks  # Before and after attention.
    # A checkpointed block runs again in the backward pass.
    assert last["forward"] >= last["backward"] * (2 if CHECKPOINTED in settings else 1)
    assert not [kind for kind in last if kind.startswith("new")]
    if name == "llama":
        # No kernel is shaped by the data: they are those of a full micro-batch, or of 2,048 rows.
        assert observed["steps"][0].keys() <= {"forward", "backward", "loss", "new loss"}
        assert {paths["micro_batch_tokens"] - 1, 2048} <= set(observed["sizes"])
        assert set(observed["sizes"]) <= {53, paths["micro_batch_tokens"] - 1, 2048}


def checkpoint_inside_the_compiled_function():
    compiling.CompiledBlocks._forward = functools.partialmethod(
        _hiding_the_checkpoint, compiling.CompiledBlocks._forward
    )


def _hiding_the_checkpoint(self, own, block, compiled, *args, **kwargs):
    def with_checkpoint(*args, **kwargs):
        block.gradient_checkpointing = was_on
        return compiled(*args, **kwargs)

    was_on = block.gradient_checkpointing
    block.gradient_checkpointing = False
    try:
        return own(self, block, with_checkpoint, *args, **kwargs)
    finally:
        block.gradient_checkpointing = was_on


@pytest.mark.long
def test_run_json_says_so_if_no_block_runs_compiled(run, tmp_path, wide_model):
    planted = [
        (compile_as_on_a_gpu, tmp_path / "counts"),
        (checkpoint_inside_the_compiled_function,),
    ]
    run("run", f"model={wide_model}", *SHORT, CHECKPOINTED, fault=(faults.together, *planted)).ok()
    paths = tiny.paths(tmp_path / "run")
    assert "forward" not in json.loads((tmp_path / "counts").read_text())["steps"][-1]
    assert paths["compiled_blocks"] == 0 and "does not run" in paths["fallbacks"]["compiled_blocks"]


@pytest.mark.long
def test_a_backward_graph_that_fails_to_compile_is_found_before_fsdp_trains(
    run, tmp_path, wide_model
):
    fault = (compile_as_on_a_gpu, tmp_path / "counts", True)
    run("run", f"model={wide_model}", *SHORT, FSDP, fault=fault).ok()
    paths = tiny.paths(tmp_path / "run")
    assert paths["compiled_blocks"] == 0
    assert paths["fallbacks"] == {"compiled_blocks": "it failed: no working C++ compiler"}

"""Whole jobs that compile as they would on a GPU, with a count of the graphs that really run."""

import collections
import dataclasses
import functools
import json

import pytest
import torch
from torch._dynamo.testing import CompileCounter
from torch._functorch.aot_autograd import make_boxed_func
from torch._inductor import compile_fx

from determined_llm import plan
from determined_llm.forward import compiling
from determined_llm.forward.flat_proof import make_flat
from determined_llm.models.forwards import replace_forwards
from determined_llm.training import build
from determined_llm.training.trainer import StepTrainer
from tests.support import families, tiny
from tests.support.passes import flat_loss, random_examples

pytestmark = pytest.mark.slow
SHORT = ["training.max_steps=2", "training.learning_rate=1e-3", "samples=0"]
SHARED_PREFIX = "data.system=please refund my broken lamp, the order is late"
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
    build.speed_up = lambda model: (0, None)  # A model on a GPU does not get the CPU's layers.


def long(*values, **options):
    return pytest.param(*values, marks=pytest.mark.long, **options)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        long("llama", [LORA, CHECKPOINTED, FSDP], id="lora, checkpointed, fsdp"),
        pytest.param("llama", [CHECKPOINTED, SHARED_PREFIX], id="checkpointed"),
        pytest.param("llama", [LORA, CHECKPOINTED], id="lora, checkpointed"),
        long("llama", [], id="full"),
        long("llama", [LORA], id="lora"),
        long("llama", [LORA, "mlp_tile_tokens=16"], id="lora, tiled"),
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
    last = observed["steps"][-1]
    assert last["loss"] and last["backward"] >= 2 * blocks  # Before and after attention.
    # A checkpointed block runs again in the backward pass, up to its last linear layer.
    assert last["forward"] >= last["backward"] * (1.5 if CHECKPOINTED in settings else 1)
    assert paths.get("fast_layers", 0) == (14 if LORA in settings and FSDP not in settings else 0)
    assert not [kind for kind in last if kind.startswith("new")]
    # No kernel is shaped by the data: they are those of a full micro-batch, or of 2,048 rows. Only
    # the start-up test's 53 tokens may have graphs of their own.
    assert observed["steps"][0].keys() <= {"forward", "backward", "loss", "new loss"}
    assert set(observed["sizes"]) - {53} == {paths["micro_batch_tokens"] - 1, 2048}


@pytest.mark.long
def test_a_block_that_shares_its_keys_is_not_compiled_anew_in_the_backward_pass():
    torch.compiler.reset()
    layers = {"num_hidden_layers": 2, "num_kv_shared_layers": 1}
    layers["layer_types"] = ["full_attention"] * 2
    model, reference = (families.model("gemma4_text", **layers).train() for _ in range(2))
    for each in (model, reference):
        assert make_flat(each, 256).reason is None
    model.activation_checkpointing_enable()
    counter = CompileCounter()
    compiler = compiling.Compiler({"backend": counter})
    replace_forwards(compiling.CompiledBlocks(model, compiler).forwards)
    loss = flat_loss(model, random_examples((9, 30)))
    graphs, calls = counter.frame_count, compiler.calls
    loss.backward()
    assert counter.frame_count == graphs and compiler.calls > calls
    flat_loss(reference, random_examples((9, 30))).backward()
    for ours, own in zip(model.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, own.grad)


def checkpoint_inside_the_compiled_function():
    """The planted fault: transformers' own checkpoint stays on, and ours does nothing."""
    compiling._call_without_checkpoint = lambda _, forward, /, *args, **kwargs: forward(
        *args, **kwargs
    )
    compiling.upstream.checkpoint_function = lambda _: lambda run, *args: run(*args)


@pytest.mark.long
def test_run_json_says_so_if_no_block_runs_compiled(run, tmp_path):
    compiled = ["training.torch_compile=true", "training.torch_compile_backend=eager"]
    run(
        "run", *SHORT, *compiled, CHECKPOINTED, fault=(checkpoint_inside_the_compiled_function,)
    ).ok()
    paths = tiny.paths(tmp_path / "run")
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

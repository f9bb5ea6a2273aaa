"""The GPU's LoRA layers, run on a CPU beside peft's own."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM

from determined_llm.forward import compiling
from determined_llm.forward.flat_proof import make_flat
from determined_llm.forward.kernels import blocks_of
from determined_llm.forward.lora_layers import lora_forwards
from determined_llm.forward.probe import gap
from determined_llm.models import quantization
from determined_llm.models.forwards import replace_forwards
from tests.support import tiny
from tests.support.passes import flat_loss, random_examples

EXAMPLES = random_examples((30, 2, 17))
WIDTH, INNER_WIDTH = 64, 192


def adapted(folder, kind=None, device="cpu", **lora):
    sizes = {"hidden_size": WIDTH, "intermediate_size": INNER_WIDTH, "attention_bias": True}
    base = tiny.model(initializer_range=0.1, **sizes)
    torch.nn.init.normal_(base.model.layers[0].self_attn.v_proj.bias)
    base.save_pretrained(folder)
    options = quantization.loading_options(kind, base.config, torch.float32, torch.device(device))
    base = AutoModelForCausalLM.from_pretrained(folder, use_kernels=False, **options).to(device)
    quantization.forbid_repacking(base)
    settings = LoraConfig(target_modules="all-linear", init_lora_weights=False, **lora)
    model = get_peft_model(base, settings)
    assert make_flat(model, 256).reason is None
    return model.train()


def results(model, is_mixed=False):
    with torch.autocast(model.device.type, torch.bfloat16, enabled=is_mixed):
        loss = flat_loss(model, EXAMPLES)
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    return [loss, *torch.autograd.grad(loss, trained)]


def speed_up(model):
    forwards = lora_forwards(blocks_of(model))
    replace_forwards(forwards)
    return len(forwards)


@pytest.mark.parametrize(
    ("kind", "lora", "layers"),
    [
        (None, {"lora_alpha": 24}, 14),
        (None, {"use_rslora": True, "bias": "all"}, 14),
        ("nf4", {}, 14),
        ("fp4", {}, 14),
        (None, {"use_dora": True}, 0),
        (None, {"lora_dropout": 0.3}, 0),
        (None, {"lora_bias": True}, 0),
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:`lora_bias=True`")
def test_the_loss_and_the_gradients_are_pefts(tmp_path, kind, lora, layers):
    model = adapted(tmp_path, kind, **lora).eval()
    expected = results(model)
    assert speed_up(model) == layers
    torch.testing.assert_close(results(model), expected, rtol=1e-4, atol=1e-5)


def assert_as_near_to_fp32_as_pefts(model):
    exact = torch.cat([each.flatten() for each in results(model)[1:]])
    own = torch.cat([each.flatten() for each in results(model, is_mixed=True)[1:]])
    assert speed_up(model)
    ours = torch.cat([each.flatten() for each in results(model, is_mixed=True)[1:]])
    assert 1e-4 < gap(ours, exact) < 1.5 * gap(own, exact)


def test_they_are_as_near_to_fp32_as_pefts_under_autocast(tmp_path):
    assert_as_near_to_fp32_as_pefts(adapted(tmp_path))


def test_a_disabled_adapter_adds_nothing(tmp_path):
    model = adapted(tmp_path)
    with model.disable_adapter():
        expected = flat_loss(model, EXAMPLES)
    speed_up(model)
    with model.disable_adapter():
        assert flat_loss(model, EXAMPLES) == expected
    assert flat_loss(model, EXAMPLES) != expected


class ProductsOfDownProj(TorchDispatchMode):
    """Counts the products with the frozen weight of `down_proj`, in the forward direction."""

    def __init__(self, model):
        super().__init__()
        self.count = 0
        self._places = {block.mlp.down_proj.weight.data_ptr() for block in blocks_of(model)}

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.__name__.startswith(("mm", "addmm")) and args[-1].data_ptr() in self._places:
            self.count += args[-1].shape == (INNER_WIDTH, WIDTH)
        return function(*args, **kwargs or {})


def test_a_checkpoint_does_not_recompute_a_blocks_last_product(tmp_path):
    model = adapted(tmp_path)
    speed_up(model)
    model.activation_checkpointing_enable()
    with ProductsOfDownProj(model) as products:
        results(model)
    assert products.count == 2


@pytest.mark.slow
@pytest.mark.parametrize("kind", [None, "nf4"])
@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_compiled_blocks_share_their_graphs_and_give_the_same(tmp_path, kind, is_checkpointed):
    torch.compiler.reset()
    model = adapted(tmp_path, kind)
    expected = results(model)
    speed_up(model)
    model.enable_input_require_grads()  # So that the first block is like the second.
    if is_checkpointed:
        model.activation_checkpointing_enable()
        compiling.leave_last_layers_eager(model)
    counter = CompileCounterWithBackend("aot_eager")
    blocks = compiling.CompiledBlocks(model, compiling.Compiler({"backend": counter}))
    replace_forwards(blocks.forwards)
    torch.testing.assert_close(results(model), expected, rtol=1e-4, atol=1e-5)
    code = "".join(graph.print_readable(print_output=False) for graph in counter.graphs)
    in_graphs = 6 if is_checkpointed else 7
    assert blocks.count_running() == 2 and code.count("autograd_function_apply(") == in_graphs

"""Models from scratch, users' own code, and ways to run them."""

import json

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM

from determined_llm.forward import kernels
from determined_llm.forward.flat import FlatForward
from determined_llm.forward.flat_proof import make_flat
from determined_llm.forward.heads import cross_entropy
from determined_llm.forward.padded import PaddedForward, padded_inputs
from determined_llm.rendering.example import Example
from determined_llm.training.trainer import StepTrainer
from tests.support import faults, tiny
from tests.support.passes import random_examples
from tests.support.processes import Process, detllm

MODULES = tiny.ROOT / "experiments/hybrid/modules.py"


def from_scratch(architecture, tokenizer, **changes):
    model = {"architecture": architecture, "tokenizer": str(tokenizer)}
    return "model=" + json.dumps(model | {"config": tiny.shape(architecture)} | changes)


def assert_learned(folder):
    losses = [loss for _, loss in tiny.curve(folder, "validation", "eval_loss")]
    assert losses[-1] < losses[0]


def require_checkpointing():
    original = StepTrainer.training_step

    def training_step(self, *args):
        assert self.model.is_activation_checkpointing
        return original(self, *args)

    StepTrainer.training_step = training_step


@pytest.mark.parametrize("architecture", tiny.slow_except(["gpt_neox", "mpt"], tiny.ARCHITECTURES))
def test_trains_from_scratch_then_with_lora(
    resumes_exactly, run, tmp_path, model_dir, architecture
):
    common = ("training.activation_checkpointing=true", "training.save_steps=6", "samples=1")
    paths = resumes_exactly(from_scratch(architecture, model_dir), *common)
    assert (paths["forward"] == "flat") == (architecture != "mpt")
    assert_learned(tmp_path / "run")
    base = (tmp_path / "run").rename(tmp_path / "base")
    assert AutoModelForCausalLM.from_pretrained(base / "model").config.model_type == architecture

    run("unbroken-lora", f"model={base}", "lora.r=4", *common, fault=(require_checkpointing,)).ok()
    for fault in (faults.pause_at(3), None):
        run("lora", f"model={base}", "lora.r=4", *common, fault=fault).ok()
    tiny.assert_same_run(tmp_path / "lora", tmp_path / "unbroken-lora")
    model = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "lora/model")
    assert model.generate(torch.tensor([[5, 6]]), min_new_tokens=5, max_new_tokens=5).shape == (
        1,
        7,
    )
    assert json.loads((tmp_path / "lora/samples.json").read_text())[0].keys() > {"before", "after"}


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_changing_one_example_never_moves_anothers_logits(architecture):
    model = tiny.model(architecture).eval()
    forward = (PaddedForward if make_flat(model, 256).reason else FlatForward)(
        model, torch.device("cpu")
    )
    first, *others = random_examples((9, 9, 6))

    def last_examples_states(first):
        seen = []
        with model.base_model.register_forward_hook(lambda _, __, out: seen.append(out[0])):
            forward([first, *others], cross_entropy)
        return model.get_output_embeddings()(seen[0].flatten(0, 1)[9:])

    changed = Example((first.input_ids + 1) % 320, first.labels)
    assert last_examples_states(first).equal(last_examples_states(changed))


@pytest.mark.parametrize(
    "architecture",
    [
        pytest.param("llama", marks=pytest.mark.slow),
        *(pytest.param(name, marks=pytest.mark.long) for name in ("gptj", "falcon")),
    ],
)
def test_compiled(resumes_exactly, run, tmp_path, architecture):
    model = f"model={tiny.save_model(tmp_path / 'model', architecture)}"
    common = (model, "lora.r=4", "training.activation_checkpointing=true", "samples=1")
    resumes_exactly(*common, "training.torch_compile=true")
    run("eager", *common).ok()
    expected = dict(tiny.curve(tmp_path / "eager"))
    assert dict(tiny.curve(tmp_path / "run")) == pytest.approx(expected, abs=1e-5)
    run("probe", *common, "training.torch_compile=true", fault=(require_graphs,)).ok()


def require_graphs():
    original = StepTrainer.training_step

    def training_step(self, *args):
        loss = original(self, *args)
        assert torch._dynamo.utils.counters["stats"]["unique_graphs"]
        return loss

    StepTrainer.training_step = training_step


def load_with_own_code(folder):
    model = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)
    print([type(layer.mlp).__name__ for layer in model.model.layers])
    assert model.generate(torch.tensor([[5, 6]]), max_new_tokens=2).shape[1] > 2


def test_swapped_modules_travel_with_the_model(resumes_exactly, run, tmp_path, model_dir):
    swaps = {"*.0.mlp": f"{MODULES}:GPTNeoXMLP", "*.1.mlp": f"{MODULES}:SquaredReluMLP"}
    assert resumes_exactly(from_scratch("llama", model_dir, modules=swaps))["forward"] == "flat"
    cache = {"HF_MODULES_CACHE": str(tmp_path / "modules")}
    detllm("export", tmp_path / "run", "--to", tmp_path / "out").refused("trust_remote_code")
    detllm("export", tmp_path / "run", "--to", tmp_path / "out", "--trust-remote-code").ok()
    for folder in ("run/model", "out"):
        loaded = Process(load_with_own_code, tmp_path / folder, env=cache).wait().ok()
        assert "['GPTNeoXMLP', 'SquaredReluMLP']" in loaded.stdout
    run("on-stored", f"model.modules={json.dumps(swaps)}", "training.max_steps=1").ok()


def test_own_class_and_its_own_config_key(run, tmp_path, model_dir):
    (tmp_path / "mine.py").write_text(
        "from transformers import LlamaForCausalLM\n"
        "class Mine(LlamaForCausalLM):\n"
        "    def __init__(self, config):\n"
        "        super().__init__(config)\n"
        "        self.model.embed_tokens.register_forward_hook(lambda m, i, o: o * config.gain)\n"
    )
    mine = from_scratch("llama", model_dir, own_class="mine.py:Mine")
    run("stock", from_scratch("llama", model_dir), "training.max_steps=1").ok()
    run("a", mine, "model.config.gain=9", "training.max_steps=1").ok()
    assert tiny.curve(tmp_path / "a") != tiny.curve(tmp_path / "stock")
    assert (tmp_path / "a/model/mine.py").exists()
    run("b", mine, "model.config.gian=9").refused("no such setting")
    (tmp_path / "other").mkdir()
    (tmp_path / "other/mine.py").write_text("class Layer: ...")
    run("b", mine, "model.modules={mlp: 'other/mine.py:Layer'}").refused("under one name")
    (tmp_path / "mine.py").write_text((tmp_path / "mine.py").read_text() + "# changed")
    run("a", mine, "model.config.gain=9", "training.max_steps=1").refused("model code")


@pytest.mark.parametrize(
    ("override", "phrase"),
    [
        ("model.architecture=lama", "Did you mean `llama`?"),
        ("model.config.num_layers=2", "Did you mean"),
        ("model.config.num_key_value_heads=3", "does not divide"),
        ("model.config.vocab_size=100", "below the tokenizer's"),
        ("model.tokenizer=null", "a new model has none"),
        ("lora=true", "Train it without `lora` first"),
        (f"model.modules={{mlp: '{MODULES}:GPTNeoXMLP'}}", "no module's name matches `mlp`"),
        (f"model.own_class={MODULES}:Nothing", "cannot import name 'Nothing'"),
        ("model.own_class=nowhere.py:A", "there is no file"),
        ("model.attention=flash", "flash needs bf16 or fp16 on a GPU"),
        ("fp8=true", "fp8"),
    ],
)
def test_refusals(run, model_dir, override, phrase):
    run("run", from_scratch("llama", model_dir), override).refused(phrase)


def record_shapes(path):
    def record(module, _, inputs):
        with path.open("a") as stream:
            print(tuple(inputs["input_ids"].shape), module.config._attn_implementation, file=stream)

    def init(self, model, *args, original=PaddedForward.__init__):
        model.register_forward_pre_hook(record, with_kwargs=True)
        original(self, model, *args)

    PaddedForward.__init__ = init


def test_fixed_shapes_and_eager_attention_change_no_loss(run, tmp_path, wide_model):
    common = (f"model={wide_model}", "data.max_length=96", "micro_batch_tokens=200")
    run("flat", *common).ok()
    fixed = ("padding=max_length", "model.attention=eager")
    run("fixed", *common, *fixed, fault=(record_shapes, tmp_path / "shapes")).ok()
    assert set((tmp_path / "shapes").read_text().splitlines()) == {"(2, 96) eager"}
    for group, name in (("training", "loss"), ("validation", "eval_loss")):
        flat, fixed = (dict(tiny.curve(tmp_path / each, group, name)) for each in ("flat", "fixed"))
        assert fixed == pytest.approx(flat, abs=1e-5)


def test_bf16_is_really_on(run, tmp_path):
    run("full", "training.max_steps=2").ok()
    run("half", "training.max_steps=2", "training.bf16=true").ok()
    assert tiny.paths(tmp_path / "half")["precision"] == "bf16"
    full, half = (dict(tiny.curve(tmp_path / name)) for name in ("full", "half"))
    assert half != full and half == pytest.approx(full, abs=0.05)


def with_loss_scaler():
    """fp16 needs a GPU, and its scaler does not."""
    original = StepTrainer.create_accelerator_and_postprocess

    def create(self):
        original(self)
        self.accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=4, growth_interval=2)

    StepTrainer.create_accelerator_and_postprocess = create


def test_the_loss_scaler_is_part_of_a_checkpoint(run, tmp_path):
    for steps, flags in ((2, ()), (4, ("--resume", tmp_path / "run"))):
        run("run", f"training.max_steps={steps}", flags=flags, fault=(with_loss_scaler,)).ok()
    assert torch.load(tmp_path / "run/checkpoints/checkpoint-4/scaler.pt")["scale"] == 16


def test_fp8_layers_in_emulation():
    pytest.importorskip("torchao")
    model, reference = tiny.model(), tiny.model()
    kernels.multiply_in_fp8(model, emulate=True)
    assert type(model.model.layers[0].mlp.up_proj).__name__ == "Float8Linear"
    inputs = padded_inputs(random_examples((13, 7)))
    loss, expected = model(**inputs).loss, reference(**inputs).loss
    loss.backward()
    assert loss != expected and loss.item() == pytest.approx(expected.item(), rel=0.01)

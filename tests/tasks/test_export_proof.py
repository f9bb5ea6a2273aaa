"""An export is read back and held to its source."""

import json
import re

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, GenerationConfig

from determined_llm.config.model import ModelConfig
from determined_llm.evaluation import export_proof
from determined_llm.models.loading import ModelSpec
from determined_llm.utils.errors import UserError
from tests.models.test_adapters import accept_unapplied_settings
from tests.support import tiny
from tests.support.processes import detllm

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def save_adapter(folder, size, targets=("q_proj", "down_proj", "lm_head")):
    """Its base is tied, and stored in bf16 as published models are."""
    tiny.model(tie_word_embeddings=True).bfloat16().save_pretrained(folder / "base")
    base = AutoModelForCausalLM.from_pretrained(folder / "base", dtype=torch.float32)
    adapted = get_peft_model(base, LoraConfig(target_modules=list(targets), task_type="CAUSAL_LM"))
    for name, weight in adapted.named_parameters():
        if "lora_B" in name:
            weight.data.normal_(std=size)
    adapted.save_pretrained(folder / "adapter")
    for name in ("base", "adapter"):
        tiny.tokenizer().save_pretrained(folder / name)
    return folder / "adapter"


def merge_into_the_tied_table():
    from determined_llm.models import merging

    merging.merge = lambda adapted: adapted.merge_and_unload()


def write_one_wrong_value():
    from determined_llm.parallel import saving

    save_file = saving.save_file

    def save(weights, *arguments, **options):
        weights["model.embed_tokens.weight"][319, 0] += 1  # No text holds this token.
        save_file(weights, *arguments, **options)

    saving.save_file = save


@pytest.mark.parametrize(
    ("fault", "flags", "phrase"),
    [
        (merge_into_the_tied_table, ("--dtype", "bfloat16"), "rounding explains"),
        pytest.param(merge_into_the_tied_table, (), "rounding explains", marks=pytest.mark.slow),
        (write_one_wrong_value, (), "embed_tokens.weight does not read back"),
    ],
)
def test_an_export_that_differs_from_its_source_leaves_nothing(tmp_path, fault, flags, phrase):
    adapter = save_adapter(tmp_path, 1e-4)
    detllm("export", tmp_path / "base", "--to", tmp_path / "earlier").ok()
    earlier = {path: path.read_bytes() for path in (tmp_path / "earlier").iterdir()}
    for name in ("earlier", "new"):
        detllm("export", adapter, "--to", tmp_path / name, *flags, before=fault).refused(phrase)
    assert {path: path.read_bytes() for path in (tmp_path / "earlier").iterdir()} == earlier
    folders = {path.name for path in tmp_path.iterdir() if path.is_dir()}
    assert folders == {"base", "adapter", "earlier"}


def survival(result):
    return float(re.search(r"([\d.]+)% of the tuning's effect", result.stdout)[1]) / 100


@pytest.mark.parametrize(
    ("size", "least", "most"), [(3e-5, 0, 0.5), pytest.param(0.03, 0.9, 1, marks=pytest.mark.slow)]
)
def test_dtype_says_how_much_of_the_tuning_survives(tmp_path, size, least, most):
    adapter, out = save_adapter(tmp_path, size), tmp_path / "out"
    result = detllm("export", adapter, "--to", out, "--dtype", "bfloat16").ok()
    assert {weight.dtype for weight in tiny.weights(out).values()} == {torch.bfloat16}
    ids = tiny.tokenizer()(export_proof._PROBE_TEXT, return_tensors="pt")["input_ids"][:, :64]
    base, exported, under = (
        AutoModelForCausalLM.from_pretrained(tmp_path / name, dtype=torch.float32)
        for name in ("base", "out", "base")
    )
    models = (base, PeftModel.from_pretrained(under, adapter), exported)
    before, tuned, after = (model(ids).logits.detach().log_softmax(-1) for model in models)
    expected = max(1 - float((after - tuned).norm() / (tuned - before).norm()), 0)
    assert least <= survival(result) == pytest.approx(expected, abs=0.01)
    assert survival(result) <= most and "tuning's effect" in (out / "README.md").read_text()


@pytest.mark.slow
def test_a_full_run_is_compared_with_its_base(run, tmp_path):
    run("run", "samples=0").ok()
    result = detllm("export", tmp_path / "run", "--to", tmp_path / "out", "--dtype", "float16")
    assert 0.99 < survival(result.ok()) <= 1


@pytest.mark.parametrize("lora", tiny.slow_except(["true"], ["true", "null"]))
def test_the_bases_sampling_settings_are_kept(run, tmp_path, lora):
    file = tiny.save_model(tmp_path / "base") / "generation_config.json"
    file.write_text(json.dumps({"eos_token_id": 1, "temperature": 0.6, "top_p": 0.9}))
    run("run", "model=base", f"lora={lora}", "training.max_steps=1", "samples=0").ok()
    detllm("export", tmp_path / "run", "--to", tmp_path / "out").ok()
    for folder in ("run/model", "out"):
        kept = GenerationConfig.from_pretrained(tmp_path / folder)
        assert not kept.do_sample
        assert (kept.temperature, kept.top_p, kept.eos_token_id) == (0.6, 0.9, [1, 3])


@pytest.mark.slow
def test_a_stored_adapter_that_cannot_be_merged_is_refused(run, tmp_path):
    run("run", "lora.lora_bias=true", "samples=0", fault=(accept_unapplied_settings,)).ok()
    checkpoint = next(tmp_path.glob("run/checkpoints/*2"))
    detllm("export", checkpoint, "--to", tmp_path / "out").refused("cannot be merged", "lora_bias")
    assert not (tmp_path / "out").exists()


def test_a_gguf_file_must_hold_an_output_layer_that_was_untied(tmp_path):
    spec = ModelSpec.of(ModelConfig(name=str(save_adapter(tmp_path, 0.1))))
    config = spec.for_inference(torch.float32, torch.device("cpu"), merge=True).config

    def list_tensors(*names):
        entries = (len(name).to_bytes(8, "little") + name for name in names)
        (tmp_path / "model.gguf").write_bytes(b"GGUF" + b"".join(entries))

    list_tensors(b"token_embd.weight", b"output.weight")
    export_proof.require_gguf_head(spec, config, tmp_path)
    list_tensors(b"token_embd.weight", b"blk.0.attn_output.weight")
    export_proof.require_gguf_head(spec, spec.config, tmp_path)
    with pytest.raises(UserError, match="untied"):
        export_proof.require_gguf_head(spec, config, tmp_path)

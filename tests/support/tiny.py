"""Tiny real models, a tokenizer for them, and small jobs."""

import json
import random
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from determined_llm.utils.trees import to_yaml

ROOT = Path(__file__).resolve().parents[2]
RECIPES = [ROOT / "const.yaml", *sorted([*ROOT.glob("ex*/**/*.yaml"), *ROOT.glob("searchers/*")])]
JOBS = [path for path in RECIPES if path.parent.name not in ("examples", "pipelines")]
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
WORDS = ["the", "order", "lamp", "refund", "please", "broken", "late", "my", "is", "box", "tent"]


def tokenizer(template=CHATML, adds_bos=False):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=320,
        special_tokens=["<s>", "</s>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator([" ".join([*WORDS, *WORDS, "user assistant system"])], trainer)
    if adds_bos:
        backend.post_processor = processors.TemplateProcessing(
            "<s> $A", special_tokens=[("<s>", 0)]
        )
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token="<s>",
        eos_token="</s>",
        pad_token="<|im_end|>",
        chat_template=template,
    )


_SHAPES = {
    "gpt2": {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
    "gptj": {"rotary_dim": 4},
    "falcon": {},
    "mpt": {"max_seq_len": 256},
    "gpt_neox": {"intermediate_size": 64},
    "mamba": {"state_size": 4},
}


ARCHITECTURES = ("llama", "mistral", "gptj", "falcon", "mpt", "gpt_neox", "gpt2", "qwen2", "qwen3")


def shape(architecture):
    usual = {"intermediate_size": 64, "num_key_value_heads": 2}
    common = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    return common | _SHAPES.get(
        architecture, usual | ({} if architecture == "qwen2" else {"head_dim": 8})
    )


def model(architecture="llama", vocab_size=320, **overrides):
    config = AutoConfig.for_model(
        architecture,
        vocab_size=vocab_size,
        max_position_embeddings=256,
        bos_token_id=0,
        eos_token_id=1,
        **{"pad_token_id": None} | shape(architecture) | overrides,
    )
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(config)


def save_model(folder, architecture="llama", **overrides):
    model(architecture, **overrides).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


def rows(count, seed=0):
    rng = random.Random(seed)

    def words(most):
        return " ".join(rng.choices(WORDS, k=rng.randint(1, most)))

    return [{"prompt": f"{index} {words(20)}", "completion": words(12)} for index in range(count)]


def pairs(count):
    return [
        {"prompt": row["prompt"], "chosen": f"please {row['completion']}", "rejected": "broken box"}
        for row in rows(count)
    ]


def write_jsonl(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def job(folder, model_dir, **changes):
    """Six steps in two epochs, each ending on a short step."""
    training = {"learning_rate": 1e-2, "num_train_epochs": 2, "save_steps": 2}
    data = {
        "train": str(write_jsonl(folder / "train.jsonl", rows(11))),
        "validation": str(write_jsonl(folder / "valid.jsonl", rows(5, seed=1))),
    }
    return {
        "task": "sft",
        "global_batch_size": 5,
        "model": {"name": str(model_dir)},
        **changes,
        "data": data | changes.get("data", {}),
        "training": training | changes.get("training", {}),
    }


def write_experiment(path, hyperparameters, **sections):
    config = {"name": "tiny", "searcher": {"name": "single", "metric": "eval_loss"}, **sections}
    path.write_text(to_yaml(config | {"hyperparameters": hyperparameters}))
    return path


def weights(folder):
    (path,) = Path(folder).glob("*.safetensors")
    return load_file(path)


def assert_same_weights(first, second):
    torch.testing.assert_close(weights(first), weights(second), rtol=0, atol=0)


def metric_rows(run, group):
    lines = map(json.loads, (Path(run) / "metrics.jsonl").read_text().splitlines())
    return [(line["step"], line["metrics"]) for line in lines if line["group"] == group]


def curve(run, group="training", name="loss"):
    return [(step, metrics[name]) for step, metrics in metric_rows(run, group)]


def paths(run):
    """Those that the last start took, with the reasons for falling back under `fallbacks`."""
    state = json.loads((Path(run) / "run.json").read_text())
    return state["paths"] | {"fallbacks": state["fallbacks"]}


def resumes(run):
    return json.loads((Path(run) / "resumes.json").read_text())


def assert_same_run(first, second):
    assert_same_weights(first / "model", second / "model")
    assert curve(first) == curve(second)
    assert curve(first, name="tokens") == curve(second, name="tokens")
    assert curve(first, "validation", "eval_loss") == curve(second, "validation", "eval_loss")


def slow_except(quick, values):
    """Parameters, of which the quick tests take only a few."""
    return [
        pytest.param(value, marks=[] if value in quick else pytest.mark.slow) for value in values
    ]


def long_except(kept, values):
    """Parameters, of which CI takes only a few. A file goes by its stem."""
    return [
        pytest.param(value, marks=[] if getattr(value, "stem", value) in kept else pytest.mark.long)
        for value in values
    ]

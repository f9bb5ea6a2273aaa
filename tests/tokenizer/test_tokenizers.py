import functools
import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from peft import AutoPeftModelForCausalLM
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from transformers import AutoModelForSequenceClassification, AutoTokenizer, PreTrainedTokenizerFast

from determined_llm.config import job
from determined_llm.models.vocabulary import extend_embeddings
from determined_llm.tokenizer.merging import merge_tokenizers
from determined_llm.tokenizer.training import train_tokenizer
from determined_llm.training.trainer import StepTrainer
from determined_llm.utils.errors import UserError
from tests.support import tiny
from tests.support.data import examples
from tests.support.processes import Process, detllm

THAI = ["สวัสดี", "น้ำ", "ที่นี่", "ผู้ใช้", "ขอบคุณ"]
TEXT = " ".join(THAI * 20 + tiny.WORDS)


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    path = tmp_path_factory.mktemp("thai") / "thai.txt"
    path.write_text(TEXT)
    return path


@pytest.mark.parametrize("algorithm", ["bpe", "unigram"])
def test_a_trained_tokenizer_loads_and_round_trips(corpus, tmp_path, algorithm):
    command = (
        "tokenizer",
        "train",
        "--data",
        corpus,
        "--vocab-size",
        400,
        "--algorithm",
        algorithm,
    )
    detllm(*command, "--out", tmp_path / "new").ok()
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "new")
    assert json.loads(tokenizer.backend_tokenizer.to_str())["model"]["type"].lower() == algorithm
    assert len(tokenizer) <= 400
    assert len(tokenizer.backend_tokenizer.pre_tokenizer.pre_tokenize_str(" ผู้ใช้")) == 1
    unseen = "  Zoë ▁ 🙂\n\tक्षत्रिय . don't "
    assert tokenizer.decode(tokenizer(unseen)["input_ids"]) == unseen
    detllm(*command, "--out", tmp_path / "new").ok()
    (tmp_path / "new" / "notes.txt").touch()
    detllm(*command, "--out", tmp_path / "new").refused("would be lost")


def base_of(family):
    """Small tokenizers, each put together as that family's real one is."""
    backend = Tokenizer(models.BPE(byte_fallback=family == "llama"))
    alphabet, special = pre_tokenizers.ByteLevel.alphabet(), ["</s>"]
    words = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.pre_tokenizer, backend.decoder = words, decoders.ByteLevel()
    if family == "neox":
        backend.normalizer = normalizers.NFC()
    if family == "falcon":
        steps = [pre_tokenizers.Punctuation("contiguous"), words, pre_tokenizers.Digits()]
        backend.pre_tokenizer = pre_tokenizers.Sequence(steps)
    if family == "llama":
        alphabet = [chr(code) for code in range(33, 127)]
        backend.pre_tokenizer = pre_tokenizers.Metaspace()
        special += [f"<0x{byte:02X}>" for byte in range(256)]
    trainer = trainers.BpeTrainer(
        special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator([" ".join([*tiny.WORDS, "ที"])], trainer)
    if family == "llama":
        backend = Tokenizer.from_str(
            json.dumps(json.loads(backend.to_str()) | {"added_tokens": []})
        )
        backend.normalizer = normalizers.Sequence(
            [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        )
        backend.pre_tokenizer = None
        undo = [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
        backend.decoder = decoders.Sequence(undo)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")
    tokenizer.add_tokens(["<extra>"])
    return tokenizer


@pytest.fixture(scope="module", params=["gpt2", "neox", "falcon", "llama"])
def merged(request, corpus, tmp_path_factory):
    base = base_of(request.param)
    extra = train_tokenizer(job.Data(train=str(corpus)), job.Tokenizer(vocab_size=400))
    folder = tmp_path_factory.mktemp("merged")
    merge_tokenizers(base, extra).save_pretrained(folder)
    return base, AutoTokenizer.from_pretrained(folder)


def test_merging_adds_merges_and_moves_no_id(merged):
    base, tokenizer = merged
    assert base.get_vocab().items() < tokenizer.get_vocab().items()
    assert tokenizer.get_added_vocab() == base.get_added_vocab()
    assert len(tokenizer("the " + " ".join(THAI))["input_ids"]) == 1 + len(THAI)


@given(
    st.text(st.characters(max_codepoint=127)),
    st.lists(st.sampled_from([*THAI, *tiny.WORDS, " ", "é"])),
)
def test_merging_keeps_ascii_ids_and_round_trips(merged, ascii_text, words):
    base, tokenizer = merged
    assert tokenizer(ascii_text)["input_ids"] == base(ascii_text)["input_ids"]
    text = "".join(words) + ascii_text
    assert tokenizer.decode(tokenizer(text)["input_ids"]) == text


def test_a_long_file_is_cut_without_changing_tokens_in_every_family(merged, tmp_path):
    text = " ".join([TEXT] * 30)
    (tmp_path / "long.txt").write_text(text)
    blocks = examples(merged[0], tmp_path / "long.txt", task="pretrain")
    assert [t for ids, _ in blocks for t in ids][:-1] == merged[0](text)["input_ids"]


def test_new_embeddings_start_at_the_mean_of_their_pieces(merged):
    base, tokenizer = merged
    model = tiny.model(vocab_size=len(base))
    old = [model.get_input_embeddings().weight.clone(), model.lm_head.weight.clone()]
    assert extend_embeddings(model, base, tokenizer) == list(range(len(base), len(tokenizer)))
    token, pieces = (each("the ผู้ใช้")["input_ids"][1:] for each in (tokenizer, base))
    for before, after in zip(old, [model.get_input_embeddings(), model.lm_head], strict=True):
        assert after.weight[: len(base)].equal(before)
        torch.testing.assert_close(after.weight[token[0]], before[pieces].mean(0))
    with pytest.raises(UserError, match="other ids"):
        extend_embeddings(model, tiny.tokenizer(), tokenizer)


def test_a_reward_model_gains_embeddings_too(merged):
    base, tokenizer = merged
    config = tiny.model(vocab_size=len(base), num_labels=1).config
    model = AutoModelForSequenceClassification.from_config(config)
    extend_embeddings(model, base, tokenizer)
    token, pieces = (each("the ผู้ใช้")["input_ids"][1:] for each in (tokenizer, base))
    table = model.get_input_embeddings().weight
    torch.testing.assert_close(table[token[0]], table[pieces].mean(0))


def keep_final_logits(path):
    original = StepTrainer.train

    def train(self, *args, **kwargs):
        rows = self.model.get_input_embeddings()(
            torch.arange(self.model.config.vocab_size)
        ).detach()
        result = original(self, *args, **kwargs)
        trained = self.model.get_input_embeddings()(torch.arange(len(rows)))
        torch.save([logits_of(self.model, self.processing_class), (rows != trained).any(1)], path)
        return result

    StepTrainer.train = train


def logits_of(model, tokenizer):
    return model.eval()(**tokenizer(TEXT[:60], return_tensors="pt")).logits.detach()


def reload_and_compare(folder, path):
    model, tokenizer = (
        AutoPeftModelForCausalLM.from_pretrained(folder, dtype="float32"),
        AutoTokenizer.from_pretrained(folder),
    )
    torch.testing.assert_close(
        logits_of(model, tokenizer), torch.load(path)[0], rtol=1e-5, atol=1e-4
    )


def assert_lora_run_reloads(model, tokenizer, text, folder):
    hparams = {
        "task": "pretrain",
        "global_batch_size": 2,
        "model": {"name": str(model), "tokenizer": str(tokenizer)},
        "lora": {"r": 2},
        "data": {"train": str(text), "max_length": 32, "validation": False},
        "training": {"max_steps": 2, "learning_rate": 1e-2},
    }
    file = tiny.write_experiment(folder / "job.yaml", hparams)
    probe = functools.partial(keep_final_logits, folder / "logits.pt")
    detllm("run", file, "--out", folder / "run", before=probe).ok()
    assert tiny.paths(folder / "run")["forward"] == "flat"
    Process(reload_and_compare, folder / "run" / "model", folder / "logits.pt").wait().ok()
    changed, old = torch.load(folder / "logits.pt")[1], len(AutoTokenizer.from_pretrained(model))
    assert changed[old:].any() and not changed[:old].any()


@pytest.mark.parametrize("architecture", ["gpt2", "llama", "gptj"])
def test_lora_trains_and_saves_the_new_embeddings(corpus, tmp_path, architecture):
    model = tiny.save_model(tmp_path / "model", architecture, vocab_size=len(tiny.tokenizer()))
    hparams = {
        "task": "tokenizer",
        "tokenizer": {"vocab_size": 400, "merge_into": str(model)},
        "data": {"train": str(corpus)},
    }
    detllm("run", tiny.write_experiment(tmp_path / "t.yaml", hparams), "--out", tmp_path / "t").ok()
    assert_lora_run_reloads(model, tmp_path / "t", corpus, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "factor"), [("openai-community/gpt2", 8), ("EleutherAI/pythia-70m-deduped", 3)]
)
def test_thai_merged_into_a_published_tokenizer(shared_data, tmp_path, model, factor):
    lines = (shared_data / "thai_constitution_2560.txt").read_text().splitlines(keepends=True)
    cut = len(lines) * 9 // 10
    (tmp_path / "thai.txt").write_text("".join(lines[:cut]))
    train = ("tokenizer", "train", "--data", tmp_path / "thai.txt", "--vocab-size", 8000)
    detllm(*train, "--out", tmp_path / "thai").ok()
    detllm("tokenizer", "merge", model, tmp_path / "thai", "--out", tmp_path / "merged").ok()
    base, merged = (AutoTokenizer.from_pretrained(name) for name in (model, tmp_path / "merged"))

    thai, english = "".join(lines[cut:]), (shared_data / "tiny_shakespeare.txt").read_text()
    before, after = (len(each(thai)["input_ids"]) for each in (base, merged))
    print(
        f"{model}: {before} tokens, then {after}: {before / after:.1f} times fewer; {len(merged)}"
    )
    assert before / after >= factor
    assert merged(english)["input_ids"] == base(english)["input_ids"]
    for text in (thai, english):
        assert merged.decode(merged(text)["input_ids"]) == text
    assert_lora_run_reloads(model, tmp_path / "merged", tmp_path / "thai.txt", tmp_path)
    assert AutoTokenizer.from_pretrained(tmp_path / "run" / "model")(thai) == merged(thai)

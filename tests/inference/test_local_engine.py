"""The engines, against one-at-a-time `generate`."""

import json
import random

import pytest
import torch
from transformers import AutoTokenizer

from determined_llm.config.inference import Generation
from determined_llm.forward.attention_layers import AttentionSettings, Reach
from determined_llm.inference import engines
from determined_llm.inference.engines.local.cpu import BlockCache, BlockPass
from determined_llm.inference.engines.local.decoders import PagedDecoder
from determined_llm.inference.engines.local.kv_cache import Context, table_of
from determined_llm.inference.requests import Request
from tests.inference.schedulers import scheduler
from tests.support import families, tiny
from tests.support.processes import detllm

LIVELY = {"initializer_range": 0.3}  # Or a random model repeats one token whatever it is given.
SIX = Generation(max_new_tokens=6)


def prompts(count):
    """Of many lengths. Most begin alike, and some are the same."""
    rng = random.Random(0)
    stems = [rng.choices(range(4, 315), k=length) for length in (0, 6, 45)]
    return [
        rng.choice(stems) + rng.choices(range(4, 9), k=rng.choice([1, 1, 9, 70]))
        for _ in range(count)
    ]


def generated(model, prompt, most):
    ids = torch.tensor([prompt])
    output = model.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=most, do_sample=False
    )
    return output[0, len(prompt) :].tolist()


def answered(engine, requests):
    return sorted(engines.answer_all(engine, requests), key=lambda answer: answer.request.number)


def assert_greedy_is_the_plain_pass(engine, model, count):
    """Each token is the likeliest in the model's own pass, with no cache, over the whole row."""
    lengths = (1, 7, 40)
    settings = [Generation(max_new_tokens=length, logprobs=True) for length in lengths]
    requests = [Request(n, row, settings[n % 3]) for n, row in enumerate(prompts(count))]
    answers = answered(engine, requests)
    assert len(answers) == count and len({t for answer in answers for t in answer.first.tokens}) > 3
    for answer in answers:
        ids = torch.tensor([answer.request.prompt + answer.first.tokens[:-1]], device=model.device)
        with torch.no_grad():
            logits = model(input_ids=ids, use_cache=False).logits[0, -len(answer.first.tokens) :]
        best = logits.log_softmax(1).max(1)
        assert answer.first.tokens == best.indices.tolist()
        assert answer.first.logprob == pytest.approx(float(best.values.sum()), abs=1e-4, rel=1e-5)
        assert (
            len(answer.first.tokens) == lengths[answer.request.number % 3]
            or answer.first.tokens[-1] == 1
        )


@pytest.mark.parametrize("name", tiny.ARCHITECTURES)
def test_greedy_of_older_architectures(tokenizer, name):
    model = tiny.model(name, **LIVELY).eval()
    engine = scheduler(model, tokenizer, 5)
    assert engine.optimizations["decoding"][0] == ("row by row" if name == "mpt" else "paged")
    assert_greedy_is_the_plain_pass(engine, model, 4 if name == "mpt" else 15)


def family(name, **overrides):
    """On its eager attention, since SDPA leaves a soft cap out."""
    model = families.model(name, **overrides).eval()
    model.set_attn_implementation("eager")
    return model


KINDS = [*families.FAMILIES, *families.MULTIMODAL, *families.RELATIVES]


@pytest.mark.parametrize("name", KINDS)
def test_families_generate_in_batches(tokenizer, name):
    model = family(name)
    engine, widths = scheduler(model, tokenizer, 5), set()
    assert engine.optimizations == {"decoding": ("paged", None)}
    head = model.get_output_embeddings()
    head.register_forward_hook(lambda _, __, logits: widths.add(logits.shape[1]))
    assert_greedy_is_the_plain_pass(engine, model, 12)
    assert 5 in widths


def test_rows_past_a_switch_of_the_rotary_embedding_go_alone(tokenizer):
    factors = {"short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
    rope = {"rope_type": "longrope", "original_max_position_embeddings": 64, **factors}
    model = family("phi3", rope_parameters=rope, original_max_position_embeddings=64)
    engine = scheduler(model, tokenizer, 5)
    assert engine.optimizations["decoding"].why_slower is None
    for answer in answered(engine, [Request(n, [9] * n, SIX) for n in (5, 8, 61, 70, 9)]):
        tokens = list(answer.request.prompt)
        for _ in answer.first.tokens:
            tokens.append(int(model(torch.tensor([tokens])).logits[0, -1].argmax()))
        assert answer.first.tokens == tokens[answer.request.number :]


def test_scores_are_not_rounded_before_their_softmax(tokenizer):
    """A bias on the keys adds one large number to all of a query's scores, as Pythia's do."""
    model = tiny.model("gpt2", **LIVELY).eval()
    for block in model.transformer.h:
        block.attn.c_attn.bias.data[32:64] = 200
    model.bfloat16()
    engine = scheduler(model, tokenizer, 8)
    assert engine.optimizations["decoding"].why_slower is None
    answers = answered(engine, [Request(n, row, SIX) for n, row in enumerate(prompts(16))])
    assert sum(a.first.tokens == generated(model, a.request.prompt, 6) for a in answers) >= 12


@pytest.mark.parametrize("name", ["llama", "qwen3_5_text"])
def test_equal_prompts_are_computed_once_and_changed_weights_count(tokenizer, name):
    model, sizes = family(name), []
    engine, prompt = scheduler(model, tokenizer, 8), list(range(10, 50))
    settings = Generation(max_new_tokens=3, temperature=1)
    requests = [Request(n, prompt, settings, seed=n % 4) for n in range(8)]
    model.get_input_embeddings().register_forward_hook(lambda _, x, __: sizes.append(x[0].numel()))
    before = [answer.first.tokens for answer in answered(engine, requests)]
    assert sizes == [40, 8, 8] and before[:4] == before[4:] and len(set(map(tuple, before))) == 4
    for weight in model.parameters():
        weight.data.mul_(1.5)
    after = [answer.first.tokens for answer in answered(engine, requests)]
    fresh = answered(scheduler(model, tokenizer, 1), requests)
    assert before != after == [answer.first.tokens for answer in fresh]


def test_no_padding_no_idle_place_and_a_prefix_computed_once(tokenizer):
    model = tiny.model(**LIVELY).eval()
    model.generation_config.eos_token_id = 319
    engine, sizes = scheduler(model, tokenizer, 4), []
    model.model.embed_tokens.register_forward_hook(lambda _, ids, __: sizes.append(ids[0].numel()))
    lengths = [30, *[3] * 15]
    stem = list(range(10, 110))
    requests = [
        Request(n, [*stem, 200 + n], Generation(max_new_tokens=k)) for n, k in enumerate(lengths)
    ]
    assert [answer.completion_tokens for answer in answered(engine, requests)] == lengths
    assert sum(sizes) == len(stem) + sum(lengths)
    assert len(sizes) == 30  # The short rows took turns beside the long one.


def test_requests_are_read_only_a_bounded_way_ahead(tokenizer):
    read = []
    requests = (read.append(n) or Request(n, [5 + n], SIX) for n in range(40))
    answered_so_far = 0
    for batch in engines.answers(scheduler(tiny.model(**LIVELY).eval(), tokenizer, 4), requests):
        assert len(read) - answered_so_far <= 2 * 4 + 1
        answered_so_far += len(batch)
    assert answered_so_far == 40


def test_a_rows_sample_depends_on_the_row_alone(tokenizer):
    model = tiny.model(**LIVELY).eval()

    def samples(batch_size, numbers, seed=0):
        settings = Generation(max_new_tokens=8, temperature=0.9, top_p=0.9, top_k=50, seed=seed)
        requests = [Request(number, [5, 6, 7], settings) for number in numbers]
        return [a.first.tokens for a in answered(scheduler(model, tokenizer, batch_size), requests)]

    everyone = samples(8, range(8))
    assert samples(1, [6, 2]) == [everyone[2], everyone[6]]
    assert len(set(map(tuple, everyone + samples(8, range(8), seed=1)))) == 16


def test_stop_strings_end_an_answer_and_are_cut(tokenizer):
    engine = scheduler(tiny.model(**LIVELY).eval(), tokenizer, 1)
    (whole,) = answered(engine, [Request(0, "my lamp", Generation(max_new_tokens=40))])
    stop = next(text for at in range(6, 30) if (text := whole.first.text[at : at + 2]).isascii())
    (cut,) = answered(
        engine, [Request(0, "my lamp", Generation(max_new_tokens=40, stop=["zzz", stop]))]
    )
    assert (cut.first.text, cut.first.finish_reason) == (
        whole.first.text.partition(stop)[0],
        "stop",
    )
    assert cut.completion_tokens < whole.completion_tokens


def test_out_of_memory_shrinks_the_batch_and_fails_only_the_row_that_cannot_fit(
    tokenizer, monkeypatch
):
    model = tiny.model(**LIVELY).eval()
    settings = Generation(max_new_tokens=6, temperature=1)
    requests = [Request(n, [n + 5] * (200 if n == 7 else 30), settings) for n in range(12)]
    engine = scheduler(model, tokenizer, 8)
    expected = [answer.first.tokens for answer in answered(engine, requests)]
    original, steps = PagedDecoder.logits, []

    def logits(self, answering, starting):
        if sum(len(row.tokens) for row in (*answering, *starting)) > 130:
            torch.empty(2**60, dtype=torch.uint8)
        steps.append(len(answering) + len(starting))
        return original(self, answering, starting)

    monkeypatch.setattr(PagedDecoder, "logits", logits)
    answers = answered(engine, requests)
    assert "out of memory" in answers.pop(7).error and engine._max_rows > 1
    assert [answer.first.tokens for answer in answers] == expected[:7] + expected[8:]
    assert sum(steps) == sum(answer.completion_tokens for answer in answers)  # None was made twice.


def through_the_command(tmp_path, name, rows, most, *flags):
    tiny.write_jsonl(tmp_path / "in.jsonl", [{"input_ids": row} for row in rows])
    output = tmp_path / f"out{len(flags)}.jsonl"
    files = ("--input", tmp_path / "in.jsonl", "--output", output)
    log = detllm("infer", "--model", name, *files, "--max-new-tokens", most, *flags).ok().stderr
    answers = map(json.loads, output.read_text().split("\n")[:-1])
    return [(row["completion"], row["completion_tokens"]) for row in answers], log


SPLIT = ("--slots", 2, "--config", "engine.name=deepspeed")


@pytest.mark.parametrize("architecture", tiny.slow_except(["llama", "gpt2"], tiny.ARCHITECTURES))
def test_deepspeed_engine_gives_the_same(tmp_path, tokenizer, architecture):
    folder = tiny.save_model(tmp_path / "model", architecture, **LIVELY)
    model, rows = tiny.model(architecture, **LIVELY).eval(), prompts(6)
    answers, log = through_the_command(tmp_path, folder, rows, 10, *SPLIT)
    expected = [generated(model, row, 10) for row in rows]
    assert answers == [(tokenizer.decode(t, skip_special_tokens=True), len(t)) for t in expected]
    held, whole = log.partition("This rank holds ")[2].replace(",", "").split()[:3:2]
    assert int(held) < 0.9 * int(whole)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "distilbert/distilgpt2",
        "EleutherAI/pythia-70m-deduped",
    ],
)
def test_published_model(tmp_path, name):
    from transformers import AutoModelForCausalLM

    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    lines = (tiny.ROOT / "experiments/support/validation.jsonl").read_text().splitlines()[:6]
    rows = [
        tokenizer(f"A customer wrote to us: {json.loads(line)['messages'][-2]['content']} We")[
            "input_ids"
        ]
        for line in lines
    ]
    expected = [generated(model, row, 16) for row in rows]
    requests = [
        Request(number, row, Generation(max_new_tokens=16)) for number, row in enumerate(rows)
    ]
    engine = scheduler(model, tokenizer, 4)
    assert engine.optimizations["decoding"].why_slower is None
    assert [answer.first.tokens for answer in answered(engine, requests)] == expected
    texts = [
        (tokenizer.decode(tokens, skip_special_tokens=True), len(tokens)) for tokens in expected
    ]
    for flags in ((), SPLIT):
        assert through_the_command(tmp_path, name, rows, 16, *flags)[0] == texts


def test_a_special_token_as_a_stop_and_a_continuations_first_space():
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    words = ["<s>", "</s>", "<end>", *(f"▁w{number}" for number in range(317))]
    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "<s>"))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    tokenizer = tiny.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="</s>", pad_token="<end>"
    )
    model = tiny.model(**LIVELY).eval()
    request = Request(0, "w1 w2", Generation(max_new_tokens=3, stop=["<end>"]))
    assert answered(scheduler(model, tokenizer, 1), [request])[0].first.text.startswith(" w")
    model.lm_head.register_forward_hook(
        lambda _, __, logits: logits.index_fill(-1, torch.tensor(2), 99)
    )
    (answer,) = answered(scheduler(model, tokenizer, 1), [request])
    assert (answer.first.tokens, answer.first.finish_reason) == ([2], "stop")


@pytest.mark.parametrize("name", tiny.slow_except(["gemma3_text"], ["gemma3_text", "llama"]))
def test_prompts_of_several_chunks_and_blocks(tokenizer, name):
    """The second borrows a prefix, and its last chunk has a single query."""
    model, rng = family(name), random.Random(0)
    first = rng.choices(range(4, 315), k=150)
    rows = [first, first[:20] + rng.choices(range(4, 315), k=129)]
    settings = Generation(max_new_tokens=3, logprobs=True)
    requests = [Request(n, row, settings) for n, row in enumerate(rows)]
    for answer in answered(scheduler(model, tokenizer, 2), requests):
        tokens = answer.first.tokens
        with torch.no_grad():
            logits = model(torch.tensor([answer.request.prompt + tokens[:-1]])).logits
        best = logits[0, -len(tokens) :].log_softmax(1).max(1)
        assert tokens == best.indices.tolist()
        assert answer.first.logprob == pytest.approx(float(best.values.sum()), abs=1e-4)


@pytest.mark.parametrize("shift", [0, 60, 200, -60, -200])
def test_decoding_attention_is_exact_whatever_the_size_of_its_scores(shift):
    """The rows have scattered blocks, and a window that begins inside a block."""
    torch.manual_seed(0)
    cache, rows = BlockCache(99), [Context([0], 99) for _ in range(3)]
    for length in (20, 50, 90):
        for number, row in enumerate(rows):
            row.tokens = [0] * (length - 9 * number)
            row.cached = len(row.tokens) - 1
            cache.make_room(row)
    query, sinks = torch.randn(3, 4, 8), torch.randn(4) + shift
    pools = [pool.normal_() for pool in cache.pools(0, query[:, :2], query[:, :2])]
    query[..., 0], pools[0][..., 0] = 1, shift
    settings = AttentionSettings.of(Reach(window=40), {"scaling": 1.0, "s_aux": sinks}, 8)
    current = BlockPass(cache, torch.from_numpy(table_of(rows)), [], rows)
    outputs = current._attend_decoding(query, pools, settings)
    for row, asking, output in zip(rows, query, outputs, strict=True):
        address = cache.address(torch.from_numpy(row.cache_slots(0, len(row.tokens))[-40:]))
        keys, values = (pool[address].repeat_interleave(2, 1).double() for pool in pools)
        scores = torch.cat([torch.einsum("hd,khd->hk", asking.double(), keys), sinks[:, None]], 1)
        expected = torch.einsum("hk,khd->hd", scores.softmax(1)[:, :-1], values)
        torch.testing.assert_close(output, expected.float(), atol=2e-4, rtol=0)

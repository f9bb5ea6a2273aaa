"""The GPU's decoding: its values with stand-ins on a CPU, and its operations on the meta device."""

import contextlib
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import _get_current_dispatch_mode

from determined_llm.config.inference import Generation
from determined_llm.forward.attention_layers import AttentionSettings, Reach, measure_attention
from determined_llm.inference import engines
from determined_llm.inference.engines.local import cuda, graphs, passes, sampling
from determined_llm.inference.engines.local.decoders import PagedDecoder, Speedups
from determined_llm.inference.engines.local.kv_cache import Context
from determined_llm.inference.engines.local.rows import BatchRow
from determined_llm.inference.requests import Request
from tests.inference import cuda_standins
from tests.inference.cuda_standins import Graph, as_on_a_gpu
from tests.inference.schedulers import scheduler
from tests.inference.test_local_engine import (
    KINDS,
    answered,
    assert_greedy_is_the_plain_pass,
    family,
    prompts,
)
from tests.support import dispatch, families, tiny

QUICK = ["llama", "gemma2", "gpt_oss", "qwen3_5_text"]
GATHERED = {"gemma2", "llama4_text"}


@pytest.mark.parametrize("name", tiny.slow_except(QUICK, KINDS))
def test_families_through_the_flash_kernel_and_graphs(tokenizer, name):
    model = family(name)
    with as_on_a_gpu():
        engine = scheduler(model, tokenizer, 5)
        taken = {path: value for path, (value, _) in engine.optimizations.items()}
        assert taken == {
            "decoding": "paged",
            "decoding_attention": "gathered" if name in GATHERED else "flash",
            "decoding_graphs": True,
        }, engine.optimizations
        assert_greedy_is_the_plain_pass(engine, model, 9)
    assert Graph.replays > 10


def lacking(*_, **__):
    raise RuntimeError("FlashAttention only supports Ampere GPUs or newer.")


def blind(*arguments, **options):
    return cuda_standins.flash(*arguments, **options | {"window_size_left": 2})


@pytest.mark.parametrize(
    ("name", "kernel", "reason"),
    [("llama", blind, "logits differ"), ("gpt_oss", lacking, "Ampere")],
)
def test_a_kernel_that_fails_its_proof_is_left_out(tokenizer, name, kernel, reason):
    model = family(name)
    with as_on_a_gpu(kernel=kernel):
        engine = scheduler(model, tokenizer, 5)
        taken, why = engine.optimizations["decoding_attention"]
        assert taken == "gathered" and reason in why and engine.optimizations["decoding_graphs"][0]
        assert_greedy_is_the_plain_pass(engine, model, 6)


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (lambda ids, out: out * (int(ids[0, 0]) >= 0), "not permitted"),
        (lambda ids, out: out + torch.tensor(ids.tolist())[..., None] % 3, "logits differ"),
    ],
    ids=["reads a value", "holds a value from the host"],
)
def test_a_step_that_cannot_be_replayed_is_not(tokenizer, fault, reason):
    model = family("llama")
    model.model.embed_tokens.register_forward_hook(lambda _, ids, out: fault(ids[0], out))
    with as_on_a_gpu():
        engine = scheduler(model, tokenizer, 5)
        taken, why = engine.optimizations["decoding_graphs"]
        assert not taken and reason in why
        assert_greedy_is_the_plain_pass(engine, model, 6)


def test_the_cache_stays_within_free_memory_and_samples_are_the_cpus(tokenizer):
    model, settings = family("llama"), Generation(max_new_tokens=9, temperature=1, top_p=0.9)
    requests = [Request(n, row, settings) for n, row in enumerate(prompts(30))]
    expected = [a.first.tokens for a in answered(scheduler(model, tokenizer, 3), requests)]
    free, held, answers = 150_000, [], []
    with as_on_a_gpu(free):
        engine = scheduler(model, tokenizer, 30)
        for batch in engines.answers(engine, requests):
            answers += batch
            held.append(sum(pool.nbytes for pools in engine._paged.cache._layers for pool in pools))
    assert free / 2 < max(held) <= 0.7 * free and engine._paged.cache._layers == []
    assert [a.first.tokens for a in sorted(answers, key=lambda a: a.request.number)] == expected


def step_operations(name, rows, flash=True, change=lambda model: None):
    """Of one decoded token for each row, with every kind of sampling."""
    model = family(name)
    reaches = {module: layer.reach for module, layer in measure_attention(model, 256).items()}
    change(model.to(dispatch.META, torch.bfloat16))
    decoder = PagedDecoder(model, reaches, Speedups(spans=True, flash=flash))
    contexts = [Context(list(range(n, 2 * n + 5)), 64) for n in range(rows)]
    settings = Generation(temperature=1, top_p=0.9, min_p=0.1, repetition_penalty=2, logprobs=True)
    draw = sampling.Draw(settings, 1, 0, np.arange(3), b"\x0f" * 40)
    for n, row in enumerate(contexts):
        decoder.start(row, [], contexts[:n])
    with torch.no_grad(), dispatch.watching() as operations:
        decoder.logits([], contexts)
        prompt_calls = operations["_flash_attention_forward"]
        operations.clear()
        for row in contexts:
            row.tokens.append(7)
        sampling.choose(decoder.logits(contexts, []), [draw] * rows)
    assert prompt_calls == operations["_flash_attention_forward"]
    return operations


@pytest.mark.parametrize("name", families.FAMILIES)
def test_a_tokens_operations_do_not_grow_with_the_rows(name):
    few, many = (step_operations(name, rows) for rows in (2, 9))
    layers = {"gemma2": 0, "lfm2": 1, "qwen3_5_text": 1, "gemma4_text": 4}.get(name, 2)
    assert few == many and few["_flash_attention_forward"] == layers
    assert not few.keys() & {"index_add_", "scatter_add_"}  # On CUDA they add in any order.


def test_nor_do_they_without_the_flash_kernel():
    assert step_operations("gpt_oss", 2, flash=False) == step_operations("gpt_oss", 9, flash=False)


def planted(fault):
    return lambda model: model.model.norm.register_forward_hook(lambda _, __, out: fault(out))


def test_the_checks_see_planted_faults(monkeypatch):
    by_row = planted(lambda out: torch.stack([row * 1 for row in out[0]])[None])
    assert step_operations("llama", 2, change=by_row) != step_operations("llama", 9, change=by_row)
    with pytest.raises(AssertionError, match="reads a value back"):
        step_operations("llama", 2, change=planted(lambda out: out * out.max().item()))
    monkeypatch.setattr(cuda, "upload", lambda values, _: torch.tensor(values))
    with pytest.raises(AssertionError, match="mixes devices"):
        step_operations("llama", 2)


def test_norms_are_fused_only_inside_a_pass():
    model = family("qwen3")
    reaches = {module: layer.reach for module, layer in measure_attention(model, 256).items()}
    decoder, row = PagedDecoder(model, reaches, Speedups(spans=True)), Context([5, 6, 7], 8)
    decoder.start(row, [], [])
    with torch.no_grad(), mock.patch.object(F, "rms_norm", wraps=F.rms_norm) as fused:
        ours, own = decoder.logits([], [row]), model(torch.tensor([row.tokens])).logits[0, -1:]
    assert fused.call_count == 2 * 4 + 1
    torch.testing.assert_close(ours, own)


def test_prompts_go_on_starting_until_every_place_is_taken(tokenizer):
    settings = Generation(max_new_tokens=40)
    requests = [Request(n, [5 + n] * 20, settings) for n in range(32)]
    model = family("llama")
    model.generation_config.eos_token_id = None
    with as_on_a_gpu():
        engine = scheduler(model, tokenizer, 32)
        engine._limits = engine._limits._replace(prompt_tokens=20)
        polls = list(engines.answers(engine, requests))
    assert sum(map(len, polls)) == 32 and len(polls) <= 31 + 40


def test_graphs_follow_the_live_rows():
    """512 answers of uneven lengths. A single graph would compute six times the live rows."""
    lengths = np.random.default_rng(0).exponential(100, 512).astype(int) + 1
    live = [int((lengths > step).sum()) for step in range(lengths.max())]
    with as_on_a_gpu():
        runner, computed = graphs.Graphs(torch.device("cpu")), 0
        for rows in live:
            table = torch.arange(4 * rows).view(4, rows)
            logits = runner.run(lambda padded: padded[0] + 1, table, 256)
            assert torch.equal(logits, table[0] + 1)
            computed += logits._base.numel()
    assert 512 * len(live) > 5 * sum(live) and computed < 1.6 * sum(live)
    assert len(runner._captures) <= 8


def test_the_next_pass_is_launched_before_the_host_reads_a_token(tokenizer, monkeypatch):
    model, events = family("llama"), []
    model.generation_config.eos_token_id = None
    requests = [Request(n, [5 + n] * 4, Generation(max_new_tokens=6)) for n in range(2)]
    for owner, name in ((graphs.Graphs, "run"), (BatchRow, "advance")):

        def noting(*arguments, name=name, original=getattr(owner, name)):  # noqa: B008
            events.append(name)
            return original(*arguments)

        monkeypatch.setattr(owner, name, noting)
    with as_on_a_gpu():
        engine = scheduler(model, tokenizer, 2)
        torch.cuda.Event.return_value.record.side_effect = lambda: events.append("copy")
        torch.cuda.Event.return_value.synchronize.side_effect = lambda: events.append("wait")
        events.clear()
        answered(engine, requests)
    assert events == ["copy", "run", "wait", "advance", "advance"] * 5 + ["advance", "advance"]


def test_a_capture_that_fails_to_end_leaves_the_callers_stream_current():
    current = ["default"]

    @contextlib.contextmanager
    def on_stream(stream):
        earlier, current[0] = current[0], stream
        try:
            yield
        finally:
            current[0] = earlier

    @contextlib.contextmanager
    def capturing(graph, pool, stream, capture_error_mode):
        """As torch's, it does not leave its stream if `capture_end` raises."""
        current[0] = stream
        yield
        raise RuntimeError("capturing stream has unjoined work")

    with (
        as_on_a_gpu(),
        mock.patch.multiple(torch.cuda, stream=on_stream, graph=capturing),
        pytest.raises(RuntimeError, match="unjoined"),
    ):
        graphs.Graphs(torch.device("cpu")).run(lambda table: table[0], torch.ones(4, 2), 256)
    assert current == ["default"]


def test_a_captured_step_of_gathered_fsdp2_weights_forks_no_stream(tokenizer):
    from torch.distributed.fsdp import fully_shard
    from torch.testing._internal.distributed.fake_pg import FakeStore

    model, forks = family("llama"), []
    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    try:
        mesh = torch.distributed.init_device_mesh("cpu", (1,))
        for unit in (*model.model.layers, model):
            fully_shard(unit, mesh=mesh, reshard_after_forward=False)

        def fork(*_):
            forks.append(isinstance(_get_current_dispatch_mode(), Graph))

        with as_on_a_gpu(), mock.patch.object(torch.cpu.Stream, "wait_stream", fork):
            engine = scheduler(model, tokenizer, 2)
    finally:
        torch.distributed.destroy_process_group()
    assert engine.optimizations["decoding_graphs"] == (True, None)
    assert forks and not any(forks)  # Other passes do fork.


@pytest.mark.parametrize("is_masked", [False, True])
def test_grouped_heads_reach_a_gpus_sdpa_repeated(is_masked):
    """Its memory-efficient kernel, which is a T4's only one and the one for masks, needs that."""
    query, key, value = torch.randn(1, 4, 5, 8), *torch.randn(2, 1, 2, 5, 8)
    visible = torch.ones(1, 1, 5, 5).tril().bool() if is_masked else None
    settings = AttentionSettings.of(Reach(), {}, 8)
    expected = F.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)
    sdpa = mock.Mock(wraps=F.scaled_dot_product_attention)
    with (
        mock.patch.object(torch.Tensor, "is_cpu", False),
        mock.patch.object(F, "scaled_dot_product_attention", sdpa),
    ):
        output = passes.attend(query, key, value, visible, settings)
    assert [each.shape[1] for each in sdpa.call_args.args[:3]] == [4, 4, 4]
    assert not sdpa.call_args.kwargs["enable_gqa"]
    torch.testing.assert_close(output, expected)

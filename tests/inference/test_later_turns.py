"""A later turn goes on from the cache of the earlier ones. The reference is the plain pass."""

import contextlib
import random

import pytest
import torch

from determined_llm.config.inference import Generation
from determined_llm.inference.engines.local import scheduler as scheduler_module
from determined_llm.inference.engines.local.decoders import PagedDecoder
from determined_llm.inference.requests import CacheHold, Request
from tests.inference.cuda_standins import as_on_a_gpu
from tests.inference.schedulers import scheduler
from tests.inference.test_local_engine import answered, family
from tests.support import families, tiny

DEVICES = {"cpu": contextlib.nullcontext, "gpu": as_on_a_gpu}


@pytest.fixture
def prefilled(monkeypatch):
    """The number of tokens that each prefill has computed."""
    counts, original = [], PagedDecoder.logits

    def logits(self, decoding, prefilling):
        counts.extend(len(row.tokens) - row.cached for row in prefilling)
        return original(self, decoding, prefilling)

    monkeypatch.setattr(PagedDecoder, "logits", logits)
    return counts


def endless(name):
    model = family(name)
    model.generation_config.eos_token_id = 10_000
    return model


def turn(number, prompt, hold, tokens=4, **settings):
    generation = Generation(max_new_tokens=tokens, logprobs=True, **settings)
    return Request(number, prompt, generation, hold=hold)


def assert_is_the_plain_pass(model, answers):
    for answer in answers:
        for sample in answer.samples:
            ids = torch.tensor([answer.request.prompt + sample.tokens[:-1]])
            with torch.no_grad():
                logits = model(input_ids=ids, use_cache=False).logits[0, -len(sample.tokens) :]
            expected = logits.log_softmax(1)[range(len(logits)), sample.tokens].sum()
            assert sample.logprob == pytest.approx(float(expected), abs=2e-4, rel=1e-5)


def is_empty(engine):
    return not engine._paged.cache._layers and not engine._paged.states.row_bytes()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", tiny.slow_except(["llama", "lfm2"], families.FAMILIES))
def test_a_later_turn_prefills_only_its_new_tokens(tokenizer, prefilled, name, device):
    """The engine runs dry between the turns, as it does while slow tools work."""
    model, holds = endless(name), [CacheHold() for _ in range(3)]
    prompts = [list(range(10 + n, 40 + 3 * n)) for n in range(3)]
    with DEVICES[device]():
        engine = scheduler(model, tokenizer, 4)
        for number in range(3):
            prefilled.clear()
            answers = answered(engine, [turn(n, prompts[n], holds[n], 2 + n) for n in range(3)])
            assert engine.poll() == [] and not is_empty(engine)
            assert_is_the_plain_pass(model, answers)
            if number:  # The result's five tokens, and at most the reply's last one.
                assert len(prefilled) == 3 and set(prefilled) <= {5, 6}
            prompts = [[*a.request.prompt, *a.first.tokens, 7, 8, 9, 7, 8] for a in answers]
    assert engine.optimizations["earlier_turns"] == ("cached", None)
    for hold in holds:
        assert not is_empty(engine)
        hold.release()
    assert is_empty(engine)


def test_the_samples_of_one_request_each_go_on(tokenizer, prefilled):
    model, hold = endless("llama"), CacheHold()
    engine, prompt = scheduler(model, tokenizer, 2), list(range(10, 50))
    (first,) = answered(engine, [turn(0, prompt, hold, n=4, temperature=3)])
    prefilled.clear()
    later = [turn(n, [*prompt, *each.tokens, 7], hold) for n, each in enumerate(first.samples)]
    assert_is_the_plain_pass(model, answered(engine, later[::-1]))
    assert prefilled == [2] * 4


@pytest.mark.parametrize(("name", "computed"), [("llama", 3), ("lfm2", 33)])
def test_a_rewritten_history_is_reused_as_far_as_it_is_equal(tokenizer, prefilled, name, computed):
    model, hold = endless(name), CacheHold()
    engine, prompt = scheduler(model, tokenizer, 2), list(range(10, 50))
    answered(engine, [turn(0, prompt, hold)])
    assert_is_the_plain_pass(model, answered(engine, [turn(0, [*prompt[:30], 7, 8, 9], hold)]))
    assert prefilled[-1] == computed


@pytest.mark.parametrize("ending", ["release", "reset"])
def test_nothing_is_reused_across_a_change_of_weights(tokenizer, prefilled, ending):
    model, hold = endless("llama"), CacheHold()
    engine, prompt = scheduler(model, tokenizer, 2), list(range(10, 50))
    (first,) = answered(engine, [turn(0, prompt, hold)])
    hold.release() if ending == "release" else engine.reset()
    for weight in model.parameters():
        weight.data.mul_(1.5)
    longer = [*prompt, *first.first.tokens, 7]
    assert_is_the_plain_pass(model, answered(engine, [turn(0, longer, hold)]))
    assert prefilled[-1] == len(longer)


@pytest.mark.parametrize("device", tiny.slow_except(["cpu"], DEVICES))
@pytest.mark.parametrize("name", tiny.slow_except(["llama"], ["llama", "lfm2"]))
@pytest.mark.parametrize("seed", tiny.slow_except([0], range(3)))
def test_turns_that_join_at_any_time_in_little_memory(tokenizer, monkeypatch, name, seed, device):
    """Some turns are evicted, some conversations are equal, and memory runs out once."""
    rng, model = random.Random(seed), endless(name)
    with DEVICES[device]():
        engine = scheduler(model, tokenizer, 4)
        room = 14 * engine._proved.block_bytes + 12 * engine._proved.row_bytes
        monkeypatch.setattr(scheduler_module, "_free_bytes", lambda *_: room)
        engine._limits = engine._limits._replace(memory_share=1)
        due = [turn(n, [5 + n % 7] * (9 + 5 * (n % 7)), CacheHold(), 3) for n in range(9)]
        turns_left, answers, polls, most_held = [3] * 9, [], 0, 0
        while any(turns_left):
            while due and rng.random() < 0.6:
                engine.submit(due.pop(rng.randrange(len(due))))
            polls += 1
            with monkeypatch.context() as patch:
                if polls == 12:
                    patch.setattr(PagedDecoder, "logits", lambda *_: torch.empty(2**58))
                finished = engine.poll()
            assert engine._paged.cache.capacity <= max(engine._max_blocks, 5)
            most_held = max(most_held, engine._held.count)
            for answer in finished:
                answers.append(answer)
                number, hold = answer.request.number, answer.request.hold
                turns_left[number] -= 1
                if turns_left[number]:
                    prompt = [
                        *answer.request.prompt,
                        *answer.first.tokens,
                        *[8] * rng.randint(0, 9),
                    ]
                    due.append(turn(number, prompt, hold, rng.randint(1, 5)))
                else:
                    hold.release()
    assert len(answers) == 27 and not any(answer.error for answer in answers)
    assert most_held > 1 and is_empty(engine)
    assert_is_the_plain_pass(model, answers)

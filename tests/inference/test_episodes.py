"""Episodes of several turns, against the chat template and the model's plain pass."""

import pytest
import torch

from determined_llm.config.inference import Generation
from determined_llm.inference.engines import answer_all
from determined_llm.inference.episodes import Start, sample_episodes
from determined_llm.inference.requests import Request
from determined_llm.rendering.records import IGNORE, Chat
from tests.inference.schedulers import scheduler, spec_of
from tests.inference.test_local_engine import LIVELY
from tests.support import tiny
from tests.support.data import published_tokenizer

SAMPLING = Generation(n=4, temperature=1, max_new_tokens=12, logprobs=True)


def ask_again(so_far):
    return [{"role": "user", "content": "my box"}] if len(so_far.samples) == 1 else None


def episodes(model, tokenizer, batch_size, settings, respond=ask_again, prompts=("lamp", "late")):
    renderer = spec_of(model, tokenizer).renderer()
    starts = []
    for number, text in enumerate(prompts):
        chat = Chat([{"role": "user", "content": text}])
        request = Request(number, renderer.prompt(chat), settings, templated=True)
        starts.append(Start(request, chat, respond))
    return starts, sample_episodes(scheduler(model, tokenizer, batch_size), renderer, starts)


def labelled(episode):
    return [int(label) for each in episode.examples for label in each.labels if label != IGNORE]


@torch.no_grad()
def logprob_of_labels(model, example):
    logits = model(torch.tensor(example.input_ids[None])).logits[0, :-1]
    labels = torch.tensor(example.labels[1:])
    return -torch.nn.functional.cross_entropy(logits, labels, reduction="sum").item()


def test_two_turns_keep_the_sampled_tokens_after_the_prompts_that_they_followed(tokenizer):
    model = tiny.model(**LIVELY).eval()
    starts, groups = episodes(model, tokenizer, 3, SAMPLING)
    assert [len(group) for group in groups] == [4, 4]
    assert [len(start.chat.messages) for start in starts] == [1, 1]
    kept_against_the_tokenizer = 0
    for episode in (*groups[0], *groups[1]):
        first, second = episode.samples
        roles = [turn["role"] for turn in episode.chat.messages]
        assert roles == ["user", "assistant", "user", "assistant"] and episode.error is None
        assert labelled(episode) == first.tokens + second.tokens
        logprob = sum(logprob_of_labels(model, example) for example in episode.examples)
        assert logprob == pytest.approx(first.logprob + second.logprob, abs=1e-3)

        second_prompt = episode.examples[-1].input_ids[: -len(second.tokens)].tolist()
        history = episode.chat.messages[:3]
        retokenized = tokenizer.apply_chat_template(history, add_generation_prompt=True).input_ids
        assert tokenizer.decode(second_prompt) == tokenizer.decode(retokenized)
        kept_against_the_tokenizer += len(episode.examples) == 1 and second_prompt != retokenized
    assert kept_against_the_tokenizer >= 4

    _, one_at_a_time = episodes(model, tokenizer, 1, SAMPLING)
    for group, alone in zip(groups, one_at_a_time, strict=True):
        assert list(map(labelled, group)) == list(map(labelled, alone))


def test_one_turn_is_the_engines_own_answer(tokenizer):
    model = tiny.model(**LIVELY).eval()
    starts, groups = episodes(model, tokenizer, 3, SAMPLING, respond=None)
    answers = answer_all(scheduler(model, tokenizer, 3), [start.request for start in starts])
    for group, answer in zip(groups, answers, strict=True):
        assert [episode.samples for episode in group] == [[sample] for sample in answer.samples]
        assert list(map(labelled, group)) == [sample.tokens for sample in answer.samples]


@pytest.mark.parametrize(("role", "examples"), [("user", 2), ("tool", 1)])
def test_a_reply_that_the_template_rewrites_ends_its_example(role, examples):
    """Qwen3 drops the reasoning of the replies before the user's last turn."""
    tokenizer = published_tokenizer("qwen3")
    model = tiny.model(vocab_size=len(tokenizer)).eval()
    model.generation_config.eos_token_id = tokenizer.eos_token_id
    script = tokenizer("<think>\nwhy\n</think>\n\nblue<|im_end|>red<|im_end|>")["input_ids"]
    dictated = iter(script)

    def dictate(module, inputs, logits):
        return torch.zeros_like(logits).index_fill(-1, torch.tensor(next(dictated)), 1)

    renderer = spec_of(model, tokenizer).renderer()
    engine = scheduler(model, tokenizer, 1)
    model.lm_head.register_forward_hook(dictate)
    chat = Chat([{"role": "user", "content": "sky?"}])
    start = Start(
        Request(0, renderer.prompt(chat), Generation(), templated=True),
        chat,
        lambda so_far: [{"role": role, "content": "no"}] if len(so_far.samples) == 1 else None,
    )
    ((episode,),) = sample_episodes(engine, renderer, [start])
    assert len(episode.examples) == examples and labelled(episode) == script
    assert ("why" in tokenizer.decode(episode.examples[-1].input_ids)) == (examples == 1)
    assert [(each.reasoning, each.text) for each in episode.samples] == [
        ("why", "blue"),
        (None, "red"),
    ]


def test_a_turn_that_fails_ends_only_its_episodes(tokenizer):
    def respond(so_far):
        is_first = len(so_far.samples) == 1
        text = "7" * 300 if so_far.chat.messages[0]["content"] == "late" else "my box"
        return [{"role": "user", "content": text}] if is_first else None

    model = tiny.model(**LIVELY).eval()
    settings = Generation(n=2, temperature=1, max_new_tokens=3)
    _, groups = episodes(model, tokenizer, 3, settings, respond, ("7" * 300, "late", "lamp"))
    assert [[len(episode.samples) for episode in group] for group in groups] == [
        [0, 0],
        [1, 1],
        [2, 2],
    ]
    assert all("256 positions" in episode.error for episode in (*groups[0], *groups[1]))
    assert all(episode.error is None and episode.is_truncated for episode in groups[2])

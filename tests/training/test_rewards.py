"""What GRPO's rewards see, and that functions written for TRL run unchanged."""

import importlib.util
import json
import math
import os
import py_compile
import types
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForSequenceClassification

from determined_llm.config.methods import RewardSource
from determined_llm.inference.engines.local import sampling
from determined_llm.inference.requests import Sample
from determined_llm.rendering.records import Chat
from determined_llm.rendering.renderer import Renderer
from determined_llm.training.rollouts.reward_models import RewardModel
from determined_llm.training.rollouts.rewards import RewardFunction, Rollouts, try_rewards
from determined_llm.training.rollouts.transcripts import Transcriber
from determined_llm.utils.errors import UserError
from determined_llm.utils.own_functions import load_function
from tests.support import tiny

TEMPLATES = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
QUESTION = {"role": "user", "content": "Twice 3?"}
ROW = {"where": "line 2", "turns": [QUESTION], "is_chat": True, "reference": "6", "columns": {}}
GRPO = (
    "task=grpo",
    "grpo={num_generations: 2, max_completion_length: 24}",
    "training.max_steps=1",
    "data={train: rows.jsonl, validation: false}",
)


def group_of(texts, row=ROW, are_truncated=None):
    tokens = [list(text.encode()) for text in texts]
    return Rollouts(row, texts, texts, tokens, are_truncated or [False] * len(texts))


def function_in(folder, source, name="reward"):
    (folder / "own.py").write_text(source)
    return RewardFunction("own", RewardSource(function=f"{folder}/own.py:{name}"))


@pytest.mark.parametrize(
    "values",
    [
        "torch.tensor([0.0, 1.0], dtype=torch.bfloat16)",
        "list(torch.arange(2))",
        "[torch.zeros(1), torch.ones(1, requires_grad=True)]",
        "np.array([False, True])",
        "[np.float32(0), np.bool_(True)]",
        "(n for n in range(2))",
    ],
)
def test_numbers_of_any_library(tmp_path, values):
    source = f"import numpy as np, torch\ndef reward(**_): return {values}"
    assert function_in(tmp_path, source)(group_of(["a", "b"])) == [0, 1]


def test_a_tensor_for_a_single_answer(tmp_path):
    function = function_in(tmp_path, "import torch\ndef reward(): return torch.ones(1)")
    assert function(group_of(["a"])) == [1]


MEETING = """
import asyncio
loops = set()
async def reward(completions, meeting=asyncio.Barrier(3)):
    loops.add(asyncio.get_running_loop())
    await asyncio.wait_for(meeting.wait(), 5)
    return [len(loops), 1 / len(completions[0][0]["content"])]
"""


def test_async_calls_wait_together_on_one_loop(tmp_path):
    function = function_in(tmp_path, MEETING)
    for _ in range(2):
        groups = [group_of([text, ""]) for text in ("a", "bb", "cccc")]
        assert function.score(groups, None) == [[1, 1], [1, 0.5], [1, 0.25]]
    with pytest.raises(UserError, match=r"own: on line 2 .* raised ZeroDivisionError"):
        function.score([*groups[:2], group_of(["", ""])], None)


def test_an_async_function_cannot_exit(tmp_path):
    function = function_in(tmp_path, "import sys\nasync def reward(): sys.exit()")
    with pytest.raises(UserError, match="line 2 ended the job"):
        function(group_of(["a", "b"]))


@pytest.mark.parametrize(
    "made",
    [
        "think_format_reward",
        "get_soft_overlong_punishment(30, 20)",
        "get_repetition_penalty_reward(2)",
        pytest.param("accuracy_reward", marks=pytest.mark.slow),
        pytest.param("reasoning_accuracy_reward", marks=pytest.mark.slow),
        pytest.param("get_cosine_scaled_reward(40)", marks=pytest.mark.slow),
    ],
)
def test_trls_own_functions(tmp_path, made):
    from trl import rewards

    texts = [r"<think>so so so</think>\boxed{6}", r"\boxed{7}"]
    group = group_of(texts, ROW | {"columns": {"solution": "$6$"}})
    ours = function_in(tmp_path, f"from trl import rewards\nreward = rewards.{made}")(group)
    theirs = eval(made, vars(rewards))(
        completions=[[{"role": "assistant", "content": text}] for text in texts],
        completion_ids=group.tokens,
        solution=["$6$"] * 2,
    )
    assert ours == theirs and ours[0] != ours[1]
    assert bool(group.logs.extra) == ("accuracy" in made)


def test_an_edit_within_the_same_second_is_the_code_that_runs(tmp_path):
    files = {
        "own.py": "from edited_helper import b\nvalue = lambda: (1, b)",
        "edited_helper.py": "b = 1",
    }
    for name, text in files.items():
        path = tmp_path / name
        path.write_text(text)
        py_compile.compile(path, invalidation_mode=py_compile.PycInvalidationMode.TIMESTAMP)
        written = path.stat().st_mtime
        path.write_text(text.replace("1", "2"))
        os.utime(path, (written, written))
    assert load_function(f"{tmp_path}/own.py:value", "reward")() == (2, 2)


def test_a_cut_answer_earns_nothing_from_the_number_that_it_ends_on():
    function = RewardFunction("sum", RewardSource(metric="numeric_match"))
    assert function(group_of(["It is 6", "It is 6"], are_truncated=[False, True])) == [1, 0]


def test_check_knows_the_other_rows(tmp_path):
    function_in(tmp_path, "def reward(prompts, hint): return [len(prompts[0]), hint[0]]")
    sources = {"own": RewardSource(function=f"{tmp_path}/own.py:reward")}
    (note,) = try_rewards(sources, ROW, [ROW | {"columns": {"hint": 1}}], system="Be calm.")
    assert "gives 2 for '6' and nan" in note
    sources = {"sum": RewardSource(metric="numeric_match")}
    with pytest.raises(UserError, match=r"rewards\.sum: the reference of line 9 .* not one number"):
        list(try_rewards(sources, ROW, [ROW | {"where": "line 9", "reference": "six or so"}]))


def tokenizer_of(family, special=()):
    tokenizer = tiny.tokenizer((TEMPLATES / f"{family}.jinja").read_text())
    tokenizer.add_tokens(list(special), special_tokens=True)
    return tokenizer


def written(tokenizer, text):
    """Return a reply's whole text, its answer and its calls, as rewards get them."""
    renderer = Renderer(tokenizer)
    tokens = tokenizer.encode(f"{text}<|im_end|>")
    message = renderer.read(renderer.prompt(Chat([QUESTION]), ""), tokens, []).message
    whole = Transcriber(renderer, None).whole_text(Sample(message, tokens=tokens))
    return whole, message["content"], message.get("tool_calls")


@pytest.mark.parametrize("special", [(), ("<think>", "</think>")], ids=["plain", "special"])
@pytest.mark.parametrize("thought", ["", "Hm."])
def test_reasoning_tags_are_kept_even_around_nothing(special, thought):
    text = f"<think>\n{thought}\n</think>\n\n6"
    assert written(tokenizer_of("qwen3", special), text) == (text, "6", None)


@pytest.mark.parametrize("special", [(), ("<tool_call>", "</tool_call>")], ids=["plain", "special"])
def test_a_references_calls_are_part_of_it(special):
    def call(city):
        return f'\n<tool_call>\n{{"name": "time", "arguments": {{"city": "{city}"}}}}\n</tool_call>'

    def rewards(row):
        texts = ["6" + call("Oslo"), "6", "6" + call("Bern"), "6" + call("Oslo") * 2]
        each = [written(tokenizer_of("qwen2_5", special), text) for text in texts]
        group = group_of([answer for _, answer, _ in each], row)
        group.calls = [calls for _, _, calls in each]
        return RewardFunction("same", RewardSource(metric="exact_match"))(group)

    function = {"name": "time", "arguments": {"city": "Oslo"}}
    assert rewards(ROW | {"reference_calls": [{"function": function}]}) == [1, 0, 0, 0]
    assert rewards(ROW) == [0, 1, 0, 0]


PIECES = [
    "<|im_end|>",
    "<|im_start|>",
    "user\n",
    "<|im_",
    "end|>",
    "</s>",
    "\n",
    "good",
    "\ufdd0\ufdef",
]


@given(st.lists(st.sampled_from(PIECES)).map("".join))
def test_an_answer_cannot_forge_a_turn_for_its_reward_model(tokenizer, text):
    judge = object.__new__(RewardModel)
    judge._renderer = Renderer(tokenizer)
    judge._frozen = types.SimpleNamespace(limit=9999)
    tokens = judge._encode(group_of([text]), 0).input_ids.tolist()
    special = [token for token in tokens if token in tokenizer.added_tokens_decoder]
    assert tokenizer.convert_ids_to_tokens(special) == ["<|im_start|>", "<|im_end|>"] * 2
    assert text.replace(PIECES[-1], "") in tokenizer.decode(tokens)


def dictate(replies):
    """The model's answers to each prompt are these tokens."""
    places = {}

    def choose(logits, draws):
        samples = [places.setdefault(draw.key, len(places)) % 2 for draw in draws]
        return torch.tensor([replies[n][d.step] for n, d in zip(samples, draws, strict=True)]), None

    sampling.choose = choose


NOTING = """
import json
def reward(prompts, completions, log_metric, log_extra, **columns):
    seen = [prompts[0], completions, columns["tests"][0]]
    print(json.dumps(seen), file=open("seen.jsonl", "a"))
    log_metric("test count", len(columns["tests"][0] or ()))
    log_metric("loss", 7)
    log_extra("place", [0, 1])
    return [0, 1]
"""


@pytest.mark.parametrize("slots", tiny.slow_except([1], [1, 2]))
def test_rewards_see_what_the_model_saw_and_wrote(run, tmp_path, tokenizer, slots):
    torch.manual_seed(0)
    config = tiny.model(num_labels=1, pad_token_id=0, initializer_range=0.2).config
    judge = AutoModelForSequenceClassification.from_config(config).eval()
    judge.save_pretrained(tmp_path / "judge")
    tokenizer.save_pretrained(tmp_path / "judge")
    (tmp_path / "own.py").write_text(NOTING)
    rows = [{"prompt": [QUESTION]}, {"prompt": QUESTION["content"], "tests": [1, {"a": None}]}]
    tiny.write_jsonl(tmp_path / "rows.jsonl", rows)
    texts = ["<think></think>6", "late"]
    replies = [tokenizer.encode(f"{text}<|im_end|>") for text in texts]
    rewards = "rewards={own: {function: 'own.py:reward'}, judge: {model: judge}}"
    job = (*GRPO, rewards, "data.system=Be calm.")
    run("run", *job, slots=slots, fault=(dictate, replies)).ok()

    turns = [{"role": "system", "content": "Be calm."}, QUESTION]
    answers = [[{"role": "assistant", "content": text}] for text in texts]
    seen = list(map(json.loads, (tmp_path / "seen.jsonl").read_text().splitlines()))
    assert len(seen) == 2 and [turns, answers, None] in seen
    assert ["Be calm.\n\nTwice 3?", texts, [1, {"a": None}]] in seen

    ((_, metrics),) = tiny.metric_rows(tmp_path / "run", "training")
    chats = [tokenizer.apply_chat_template(turns + each, return_tensors="pt") for each in answers]
    scores = [judge(chat["input_ids"]).logits.item() for chat in chats]
    assert metrics["rewards/judge"] == pytest.approx(sum(scores) / 2, abs=1e-5)
    assert (metrics["test count"], metrics["logged/loss"]) == (1, 7) and metrics["loss"] != 7
    (shown,) = json.loads((tmp_path / "run/rollouts.json").read_text())
    assert shown["extra"] == {"place": ["0", "1"]}


def test_a_reference_that_is_no_number_is_refused_before_training(run, tmp_path):
    rows = [{"prompt": f"Twice {n}?", "answer": str(2 * n)} for n in range(30)]
    tiny.write_jsonl(tmp_path / "rows.jsonl", [*rows, {"prompt": "Which?", "answer": "(1, 2)"}])
    result = run("run", *GRPO, "rewards.sum.metric=numeric_match")
    result.refused("rewards.sum: the reference of line 31", "is not one number")
    assert "step 1" not in result.stderr


@pytest.mark.parametrize("switch", [[], ["grpo.disable_dropout=false"]], ids=["default", "on"])
def test_without_dropout_the_first_step_has_no_divergence(run, tmp_path, switch):
    (tmp_path / "own.py").write_text("def reward(): return [0, 1]")
    tiny.write_jsonl(tmp_path / "rows.jsonl", tiny.rows(3))
    job = (*GRPO, "rewards.own.function=own.py:reward", "grpo.beta=0.04", "grpo.num_iterations=2")
    run("run", *job, "model.config.attention_dropout=0.5", *switch).ok()
    ((_, divergence),) = tiny.curve(tmp_path / "run", name="kl")
    assert math.isclose(divergence, 0, abs_tol=1e-7) == (not switch)

"""`detllm evaluate --worst`, and the rows' losses, against plain transformers."""

import functools
import json
import shutil

import pytest
import torch

from determined_llm.batch import sharing
from determined_llm.evaluation import perplexity
from determined_llm.records.run_folder import WORST_ROWS
from tests.support import tiny
from tests.support.processes import detllm

# It rewrites earlier replies, so each reply of a chat gets an example of its own.
FORGETFUL = tiny.CHATML.replace(
    "{{ m.content }}", "{{ m.content if loop.last or m.role != 'assistant' else '...' }}"
)


def turns(*texts):
    roles = ("user", "assistant")
    return [{"role": roles[n % 2], "content": text} for n, text in enumerate(texts)]


def plain_loss(model, tokenizer, chat, window, stride):
    """The mean loss of a chat's replies, each after its own prompt, and their tokens' number."""
    losses = []
    for end in range(2, len(chat) + 1, 2):
        prompt = tokenizer.apply_chat_template(
            chat[: end - 1], add_generation_prompt=True, tokenize=False
        )
        before = tokenizer.encode(prompt)
        ids = torch.tensor(before + tokenizer.encode(chat[end - 1]["content"] + "<|im_end|>"))
        by_position = {}
        for start in range(0, len(ids), stride):
            piece = ids[start : start + window]
            logits = model(piece[None]).logits[0, :-1]
            each = torch.nn.functional.cross_entropy(logits, piece[1:], reduction="none")
            by_position = dict(enumerate(each.tolist(), start + 1)) | by_position
        losses += [loss for position, loss in by_position.items() if position >= len(before)]
    return sum(losses) / len(losses), len(losses)


@pytest.fixture
def chats(tmp_path, wide_model):
    """Writes a model and rows, and returns the chats that can be scored by their rows' numbers."""
    shutil.copytree(wide_model, tmp_path / "model")
    (tmp_path / "model/chat_template.jinja").write_text(FORGETFUL)
    chats = {n: turns(*row.values()) for n, row in enumerate(tiny.rows(9), 1)}
    chats[4] = turns("my box", "is late", "refund please", "the <b>order</b>")
    chats[7] = turns("the tent", " ".join(tiny.WORDS * 4))
    lines = {n: json.dumps({"messages": chat}) for n, chat in chats.items()}
    lines[2] = "{}"
    lines[6] = json.dumps({"messages": chats[6], "label": False})
    text = "".join(line + (" " if n in (1, 2) else "\n\n") for n, line in lines.items())
    (tmp_path / "rows.jsonl").write_text(text)  # Its first three rows share a line.
    return {n: chat for n, chat in chats.items() if n not in (2, 6)}


def evaluate(tmp_path, *flags, **options):
    command = ("evaluate", "--model", "./model", "--data", "rows.jsonl", "--output", "scores")
    return detllm(*command, "--window", 24, "--stride", 10, *flags, cwd=tmp_path, **options)


def assert_plain_losses(tmp_path, chats, name="losses.jsonl"):
    model = tiny.AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    tokenizer = tiny.tokenizer(FORGETFUL)
    expected = []
    for number, chat in chats.items():
        loss, tokens = plain_loss(model, tokenizer, chat, window=24, stride=10)
        expected.append({"row": number, "loss": pytest.approx(loss, rel=1e-5), "tokens": tokens})
    written = [json.loads(line) for line in (tmp_path / "scores" / name).read_text().splitlines()]
    assert written == expected
    return written


def test_each_row_has_the_loss_of_plain_transformers(tmp_path, chats):
    shown = evaluate(tmp_path, "--worst", 50).ok().stdout
    losses = assert_plain_losses(tmp_path, chats)
    scores = json.loads((tmp_path / "scores/scores.json").read_text())
    _, *listed = scores["tables"][WORST_ROWS]
    ranked = sorted(losses, key=lambda row: -row["loss"])
    assert [[row[0], *row[2:4]] for row in listed] == [list(row.values()) for row in ranked]
    texts = {row[0]: [row[1], *row[4:]] for row in listed}
    assert texts[5] == ["rows.jsonl, line 5", *(turn["content"] for turn in chats[5])]
    assert "user: refund please" in texts[4][2] and "refund please" in shown
    page = (tmp_path / "scores/scores.html").read_text()
    assert "the &lt;b&gt;order" in page and WORST_ROWS in page


def pause_after_a_few_windows():
    perplexity._TOKENS_IN_A_CPU_PASS = 24
    sharing._SECONDS_IN_A_ROUND = 0


@pytest.mark.slow
def test_a_resume_on_other_slots_gives_the_same_rows(tmp_path, chats):
    flags = ("--worst", 2, "--against", "./model")
    before = functools.partial(pause_after_a_few_windows)
    paused = evaluate(tmp_path, *flags, before=before, env={"DETLLM_PAUSE_AFTER": "3"}).ok()
    assert "Paused" in paused.stderr and not (tmp_path / "scores/losses.jsonl").exists()
    assert "Resuming" in evaluate(tmp_path, *flags, "--slots", 2).ok().stderr
    losses = assert_plain_losses(tmp_path, chats)
    assert_plain_losses(tmp_path, chats, "against_losses.jsonl")
    _, *listed = json.loads((tmp_path / "scores/scores.json").read_text())["tables"][WORST_ROWS]
    assert [row[2] for row in listed] == sorted((row["loss"] for row in losses), reverse=True)[:2]


@pytest.mark.slow
def test_a_sample_keeps_the_numbers_of_the_file(tmp_path, chats):
    evaluate(tmp_path, "--config", "input.fraction=0.5", "--config", "evaluation.rows=4").ok()
    assert_plain_losses(tmp_path, {number: chats[number] for number in (1, 3, 5, 7)})


@pytest.mark.slow
def test_what_has_no_rows_losses_is_refused_and_a_users_file_stays(tmp_path, chats):
    (tmp_path / "text.txt").write_text("my box is late")
    command = ("evaluate", "--model", "./model", "--worst", 3, "--data")
    detllm(*command, "text.txt", cwd=tmp_path).refused("--worst: text.txt is one document")
    answers = ("rows.jsonl", "--metric", "exact_match", "--no-perplexity")
    detllm(*command, *answers, cwd=tmp_path).refused("--worst: it ranks rows by their loss")
    (tmp_path / "scores").mkdir()
    (tmp_path / "scores/losses.jsonl").write_text("Mine.")
    evaluate(tmp_path).refused("losses.jsonl exists, and would be lost")
    assert (tmp_path / "scores/losses.jsonl").read_text() == "Mine."


@pytest.mark.long
def test_no_losses_of_an_earlier_evaluation_stay_beside_new_scores(tmp_path, chats):
    scores = tmp_path / "scores"
    evaluate(tmp_path, "--against", "./model").ok()
    assert (scores / "against_losses.jsonl").exists()

    def forget_windows():
        (scores / "windows.jsonl").unlink()
        shutil.rmtree(scores / "windows.jsonl.parts")

    forget_windows()
    tiny.save_model(tmp_path / "other")
    evaluate(tmp_path, "--model", "./other").ok()
    assert [path.name for path in scores.glob("*losses.jsonl")] == ["losses.jsonl"]

    forget_windows()
    (tmp_path / "text.txt").write_text("my box is late")  # It has no rows, and so no losses.
    (scores / "answers.csv").write_text("Mine.")
    evaluate(tmp_path, "--data", "text.txt").ok()
    assert not list(scores.glob("*losses.jsonl")) and (scores / "answers.csv").exists()

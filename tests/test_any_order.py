"""Real commands in a random order, with outputs that collide and writes that fail.

After each one, every earlier result is unchanged or was replaced by one of its own kind. Every
exit 0 leaves a result that loads, and a model scores as it did when it was made.
"""

import collections
import dataclasses
import functools
import json
import random
import resource
from pathlib import Path

import datasets
import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.support import tiny
from tests.support.processes import detllm

TESTED = tiny.rows(3, seed=1)
FOLDERS = ("out/a", "out/b", "mine")
FILES = ("out/a.jsonl", "out/b.jsonl", "train.jsonl", "mine/answers.jsonl")


@dataclasses.dataclass
class Result:
    kind: str
    files: dict
    loss: float | None = None
    base: str | None = None
    """Of an adapter, the result that it was trained on."""
    has_lost_base: bool = False


@dataclasses.dataclass
class Run:
    flags: list
    base: str | None
    steps: int = 2
    is_finished: bool = False


def limit_files(size):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


def contents(path):
    paths = [path] if path.is_file() else [each for each in path.rglob("*") if each.is_file()]
    return {each.relative_to(path): each.read_bytes() for each in paths}


@torch.no_grad()
def plain_loss(folder):
    """Of the tested replies, in plain transformers."""
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), tiny.tokenizer()
    total = count = 0
    for row in TESTED:
        prompt = tokenizer.encode(f"<|im_start|>user\n{row['prompt']}<|im_end|>\n")
        prompt += tokenizer.encode("<|im_start|>assistant\n")
        reply = tokenizer.encode(f"{row['completion']}<|im_end|>")
        labels = torch.tensor([[-100] * len(prompt) + reply])
        total += model(torch.tensor([prompt + reply]), labels=labels).loss.item() * len(reply)
        count += len(reply)
    return total / count


class Walk:
    def __init__(self, root, model_dir, seed):
        self.root, self.random = root, random.Random(seed)
        self.runs, self.seen = {}, collections.Counter()
        job = tiny.job(root, model_dir, training={"max_steps": 2, "save_steps": 1})
        tiny.write_jsonl(root / "valid.jsonl", TESTED)
        tiny.write_experiment(root / "train.yaml", job)
        preparing = {"task": "prepare", "model": str(model_dir), "data": job["data"]}
        tiny.write_experiment(root / "prepare.yaml", preparing)
        (root / "mine").mkdir()
        (root / "mine/scores.json").write_text('{"mine": 1}')
        tiny.write_jsonl(root / "mine/answers.jsonl", [{"mine": 2}])
        own = ("mine", "train.jsonl", "valid.jsonl")
        self.results = {name: Result("the user's", contents(root / name)) for name in own}

    def step(self):
        if not self.models():
            return self.go_on() if self.runs else self.train()
        weights = {
            self.train: 1, self.tune_on_top: 2, self.extend: 2, self.go_on: 2, self.prepare: 2,
            self.export: 4, self.evaluate: 3, self.infer: 2,
        }  # fmt: skip
        (action,) = self.random.choices(list(weights), list(weights.values()))
        action()

    def models(self):
        return [name for name, result in self.results.items() if result.loss is not None]

    def folder(self):
        return self.random.choice([*FOLDERS, *(n for n in self.results if "." not in n)])

    def command(self, *arguments, kind=None, output=None, env=None, may_fail=True):
        """Runs it, holds every earlier result to the promise, and returns it if it succeeded."""
        limit = self.random.choice([None] * 6 + [8000, 40000]) if may_fail else None
        before = limit and functools.partial(limit_files, limit)
        print("detllm", *arguments, f"(files of up to {limit} bytes)" if limit else "")
        done = detllm(*arguments, cwd=self.root, before=before, env=env)
        assert done.status in (0, 2) and "Traceback" not in done.stderr, done.stderr[-3000:]
        assert "HF_TOKEN" not in done.stderr
        self.seen[kind, done.status] += 1
        self.last = done
        for name, result in list(self.results.items()):
            now = contents(self.root / name)
            if all(now.get(file) == content for file, content in result.files.items()):
                continue
            assert (name, result.kind) == (output, kind), f"{name}, {result.kind}, was changed"
            if kind == "run's model":  # It is set aside before its run goes on.
                aside = (self.root / name).parent.glob("superseded-*/model")
                assert result.files in map(contents, aside)
            else:
                assert done.status == 0, f"a failed command changed {name}"
                for each in self.results.values():
                    each.has_lost_base |= each.base == name
            del self.results[name]
        return done if done.status == 0 else None

    def keep(self, name, kind, **facts):
        self.results[name] = Result(kind, contents(self.root / name), **facts)

    def train(self, *flags, base=None):
        name = f"runs/{len(self.runs)}"
        self.runs[name] = Run(list(flags), base)
        self.start(name)

    def tune_on_top(self):
        model = self.random.choice(self.models())
        base = self.results[model].base or model
        self.train("--config", f"model={model}", "--config", "lora=true", base=base)

    def extend(self):
        name = self.random.choice(list(self.runs))
        run = self.runs[name]
        if run.is_finished:
            run.steps += 2
            run.flags += ["--config", f"training.max_steps={run.steps}", "--resume", name]
        self.start(name)
        for adapter in [n for n in self.models() if self.results[n].base == f"{name}/model"]:
            self.score(adapter)

    def go_on(self):
        unfinished = [name for name, run in self.runs.items() if not run.is_finished]
        self.start(self.random.choice(unfinished or list(self.runs)))

    def start(self, name):
        run, model = self.runs[name], f"{name}/model"
        pause = {"DETLLM_PAUSE_AFTER": "1"} if self.random.random() < 0.3 else None
        arguments = ("run", "train.yaml", "--out", name, *run.flags)
        done = self.command(*arguments, kind="run's model", output=model, env=pause)
        run.is_finished = (self.root / model).is_dir()
        if done and "Paused" in done.stderr:
            self.seen["paused"] += 1
        elif done and model not in self.results:
            step, loss = tiny.curve(self.root / name, "validation", "eval_loss")[-1]
            assert step == run.steps
            self.keep(model, "run's model", loss=loss, base=run.base)
            if not run.base:
                assert plain_loss(self.root / model) == pytest.approx(loss, abs=1e-4)

    def prepare(self):
        output, scratch = self.folder(), f"scratch/{self.random.random()}"
        arguments = ("run", "prepare.yaml", "--out", scratch, "--config", f"output={output}")
        if self.command(*arguments, kind="prepared data", output=output):
            assert len(datasets.load_from_disk(self.root / output)["train"]) == 11
            self.keep(output, "prepared data")

    def export(self):
        model, output = self.random.choice(self.models()), self.folder()
        loss = self.results[model].loss
        if self.command("export", model, "--to", output, kind="export", output=output):
            assert plain_loss(self.root / output) == pytest.approx(loss, abs=1e-4)
            self.keep(output, "export", loss=loss)

    def evaluate(self):
        self.score(self.random.choice(self.models()), self.folder())

    def score(self, model, output=None):
        result, flags = self.results[model], ("--output", output) if output else ()
        arguments = ("evaluate", "--model", model, "--data", "valid.jsonl", "--json", *flags)
        done = self.command(*arguments, kind="scores", output=output, may_fail=bool(output))
        assert done or output or result.has_lost_base, self.last.stderr
        if done:
            assert json.loads(done.stdout)["loss"] == pytest.approx(result.loss, abs=1e-4)
        if done and output:
            stored = json.loads((self.root / output / "scores.json").read_text())
            assert stored == json.loads(done.stdout)
            assert self.results.get(output, Result("scores", {})).kind == "scores"
            self.keep(output, "scores")

    def infer(self):
        model, output = self.random.choice(self.models()), self.random.choice(FILES)
        flags = ("--input", "valid.jsonl", "--output", output, "--max-new-tokens", 2)
        if self.command("infer", "--model", model, *flags, kind="answers", output=output):
            rows = map(json.loads, Path(self.root, output).read_text().splitlines())
            assert [row["prompt"] for row in rows] == [row["prompt"] for row in TESTED]
            self.keep(output, "answers")


@pytest.mark.parametrize(
    ("seed", "steps"), [(0, 14), *(pytest.param(n, 40, marks=pytest.mark.slow) for n in (1, 2, 3))]
)
def test_no_order_of_commands_loses_or_swaps_a_result(tmp_path, model_dir, seed, steps):
    walk = Walk(tmp_path, model_dir, seed)
    for _ in range(steps):
        walk.step()
    for model in walk.models():
        walk.score(model)
    statuses = collections.Counter(key[1] for key in walk.seen.elements() if key != "paused")
    assert statuses[0] >= steps / 3 and statuses[2] >= 2, walk.seen

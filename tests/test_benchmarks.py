"""The harness of the benchmarks: its order of runs, its ratios, and what its clock measures."""

import json
import sys

import psutil
import pytest

from benchmarks import compare as harness
from benchmarks import gpu, images, offline, training
from benchmarks.compare import Peer, compare, same_losses
from benchmarks.measure import WORK_LIMIT, Measured, TooSlow
from tests.support import tiny, vision
from tests.support.processes import until


class Race:
    """Runs that take the seconds that they are given, and note their order."""

    def __init__(self, out):
        self.order = []
        self.out = out

    def runner(self, name, *seconds, losses=(1.0,)):
        remaining = list(seconds)

        def run(work, folder):
            self.order.append(name)
            taken = remaining.pop(0)
            if taken > (WORK_LIMIT.get() or taken):
                raise TooSlow
            return Measured(taken + 10, 1.0, "", taken), list(losses)

        return run

    def start(self, ours, *peers, rounds=3, chosen=""):
        compare("race", ours, list(peers), [], flops=0, rounds=rounds, chosen=chosen, out=self.out)

    def lines(self):
        return [json.loads(line) for line in self.out.read_text().splitlines()]


@pytest.fixture
def race(tmp_path, monkeypatch):
    monkeypatch.setattr(harness, "matrix_product_speed", lambda: 1e9)
    return Race(tmp_path / "bench.jsonl")


def test_later_rounds_run_a_peers_quickest_setting_between_two_of_ours(race, capsys):
    settings = {"a": race.runner("a", 9), "b": race.runner("b", 4, 12, 9), "c": race.runner("c", 5)}
    reference = Peer("check", "Check", {"": race.runner("check", 50)}, same_losses, True)
    unwanted = Peer("other", "Other", {"": race.runner("other")}, same_losses)
    peers = Peer("trl", "TRL", settings, same_losses), reference, unwanted
    race.start(race.runner("us", 1, 3, 3, 3), *peers, chosen="trl")

    assert race.order == ["us", "a", "b", "c", "check", "us", "b", "us", "b", "us"]
    assert "| TRL, b | 4.0, 12.0, 9.0 | 3.00 (2.00 to 4.00) |" in capsys.readouterr().out
    assert race.lines()[3]["ended_after"] == 4
    assert race.lines()[-2]["ratios"] == [2, 4, 3] and "cores" in race.lines()[-2]["machine"]


def test_a_crash_keeps_the_runs_before_it(race):
    with pytest.raises(IndexError):
        race.start(race.runner("us", 1, 2), Peer("p", "P", {"": race.runner("p", 3)}, same_losses))
    assert [line["work_seconds"] for line in race.lines()] == [1, 3, 2]


@pytest.mark.parametrize("losses", [[1.001], [float("nan")], [1.0, 1.0]])
def test_a_peer_that_did_other_work_fails_the_benchmark(race, losses):
    peer = Peer("p", "P", {"": race.runner("p", 3, losses=losses)}, same_losses)
    with pytest.raises(SystemExit, match="P did not do the same work"):
        race.start(race.runner("us", 1, 1), peer, rounds=1)


def test_an_unknown_peer_is_refused(race):
    with pytest.raises(SystemExit, match=r"there is no trl\. Choose from p"):
        race.start(race.runner("us"), Peer("p", "P", {}, same_losses), chosen="trl")


_LEAVES_A_CHILD = """
import subprocess, sys
child = subprocess.Popen(["sleep", "600"])
print(child.pid, flush=True)
child.wait()
"""


def test_an_offline_part_that_fails_or_hangs_ends_no_other_and_is_not_repeated(
    tmp_path, monkeypatch
):
    scripts = {"fails": "raise SystemExit(3)", "hangs": _LEAVES_A_CHILD, "passes": "pass"}
    monkeypatch.setattr(offline, "PARTS", tuple(scripts))
    monkeypatch.setattr(offline, "PART_SECONDS", 2)
    monkeypatch.setattr(
        offline, "command_of", lambda part, *_: [sys.executable, "-S", "-c", scripts[part]]
    )

    def outcomes():
        lines = (tmp_path / "parts.jsonl").read_text().splitlines()
        return [json.loads(line)["outcome"] for line in lines]

    assert offline.main(["--out", str(tmp_path), "--next"]) == 1 and outcomes() == ["failed"]
    assert offline.main(["--out", str(tmp_path)]) == 1
    assert outcomes() == ["failed", "out of time", "passed"]
    (child,) = [int(word) for word in (tmp_path / "log.txt").read_text().split() if word.isdigit()]

    def has_ended():
        try:
            return psutil.Process(child).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    until(has_ended, seconds=10)
    assert offline.main(["--out", str(tmp_path), "passes"]) == 0 and len(outcomes()) == 4


def test_the_offline_parts_hold_every_gpu_benchmark():
    assert list(offline.BENCHMARKS) == list(gpu.BENCHMARKS)


@pytest.mark.slow
@pytest.mark.long
def test_the_clock_times_the_same_steps_in_our_trainer_and_in_the_stock_one(tmp_path, monkeypatch):
    monkeypatch.chdir(tiny.ROOT)
    model = tiny.model()
    model.config.max_position_embeddings = training.MAX_LENGTH
    model.save_pretrained(tmp_path / "model")
    tiny.tokenizer().save_pretrained(tmp_path / "model")
    rows = tiny.write_jsonl(tmp_path / "rows.jsonl", tiny.rows(16))
    out = tmp_path / "bench.jsonl"
    training.finetune(rows, str(tmp_path / "model"), rounds=1, chosen="trainer-8", out=out)

    *runs, _, theirs = map(json.loads, out.read_text().splitlines())
    assert [run["who"] for run in runs] == ["detllm", "Trainer", "detllm"]
    assert all(0 < run["work_seconds"] < run["job_seconds"] for run in runs)
    assert theirs["agreement"].startswith("each loss within")
    run = training.peer_run("benchmarks.peer_trainers", tmp_path / "model")
    token = WORK_LIMIT.set(1e-4)
    with pytest.raises(TooSlow):
        run([{"input_ids": [5, 6], "labels": [5, 6]}], tmp_path / "limited")
    WORK_LIMIT.reset(token)


@pytest.mark.slow
@pytest.mark.long
def test_the_peers_do_the_same_work_on_pictures(tmp_path, monkeypatch):
    monkeypatch.chdir(tiny.ROOT)
    monkeypatch.setenv("DETLLM_CACHE", str(tmp_path / "cache"))  # The benchmark changes it.
    model = vision.save(tmp_path / "model", "idefics3")
    out = tmp_path / "bench.jsonl"
    images.main(str(model), pictures=4, asked_pictures=2, only="finetune,infer", rounds=1, out=out)

    lines = map(json.loads, out.read_text().splitlines())
    losses, *answers = [line["agreement"] for line in lines if "agreement" in line]
    assert losses.startswith("each loss within")
    assert answers == ["2 of 2 answers the same"] * 2


@pytest.mark.slow
@pytest.mark.long
def test_ten_times_the_pictures_take_the_same_memory(tmp_path, monkeypatch):
    monkeypatch.chdir(tiny.ROOT)
    monkeypatch.setenv("DETLLM_CACHE", str(tmp_path / "cache"))  # The benchmark changes it.
    out = tmp_path / "bench.jsonl"
    images.main(only="memory", out=out)

    lines = map(json.loads, out.read_text().splitlines())
    growth = {line["task"]: line["peak_gb"]["640"] / line["peak_gb"]["64"] for line in lines}
    assert growth == pytest.approx({"sft": 1, "infer": 1}, abs=0.1)

"""Bytes change in stored files, and no job gives another result with exit status 0."""

import contextlib
import json
import random
import shutil
from types import SimpleNamespace

import pytest

from determined_llm.batch.ledger import Ledger, Summary
from determined_llm.batch.parts import RowResult
from determined_llm.config.data import Data
from determined_llm.config.search import Searcher
from determined_llm.data.tokens.encoding import EncodingConfig
from determined_llm.data.tokens.prepared import prepare
from determined_llm.local.folder import find_checkpoint
from determined_llm.models.names import resolve
from determined_llm.records.job_file import read_job_file
from determined_llm.records.run_folder import RunFolder
from determined_llm.runtime.folders import write_result
from determined_llm.runtime.local import LocalTrial, judge_at_rungs
from determined_llm.runtime.output_store import OutputStore
from determined_llm.storage.paths import path_of
from determined_llm.utils.errors import UserError
from tests.local.test_search import ASHA
from tests.support import tiny
from tests.support.faults import pause_at
from tests.support.processes import detllm


def flip(path, rng):
    """Flips one bit, or zeroes a few bytes."""
    content = bytearray(original := path.read_bytes())
    while content == original:
        place = rng.randrange(len(content))
        if rng.random() < 0.75:
            content[place] ^= 1 << rng.randrange(8)
        else:
            content[place : place + 16] = bytes(len(content[place : place + 16]))
    path.write_bytes(content)


def contents(folder):
    return {path: path.read_bytes() for path in sorted(folder.rglob("*")) if path.is_file()}


def after_flips(folder, observe, pattern="**/*", times=8):
    """Damages each file in turn. Yields what is then observed, unless that is a refusal."""
    rng, before = random.Random(0), contents(folder)
    targets = [path for path in sorted(folder.glob(pattern)) if before.get(path)]
    assert targets
    for path in targets * times:
        flip(path, rng)
        try:
            seen = observe()
        except UserError:
            seen = None
        now = contents(folder)
        for added in now.keys() - before.keys():
            added.unlink()
        for changed in (p for p in before if now.get(p) != before[p]):
            changed.parent.mkdir(parents=True, exist_ok=True)
            changed.write_bytes(before[changed])
        if seen is not None:
            yield path.name, seen


@pytest.fixture(scope="module")
def finished(tmp_path_factory, model_dir):
    folder = tmp_path_factory.mktemp("finished")
    job = tiny.write_experiment(folder / "job.yaml", tiny.job(folder, model_dir))
    detllm("run", job, "--out", folder / "run").ok()
    return folder / "run"


def test_a_resume_never_starts_from_changed_bytes(finished):
    sound = contents(finished)

    def resume():
        with LocalTrial(finished, launch=None) as trial:
            start = trial.starting_point()
        assert all(sound[path] == content for path, content in contents(start.path).items())
        return start.record.step, RunFolder(finished).read_metrics()

    step, metrics = resume()
    assert step == 6 and len(metrics) > 6
    steps = dict(after_flips(finished, lambda: resume()[0], "checkpoints/*-6/*", times=1))
    assert {"optimizer.pt", "model.safetensors", "rng_state.pth"} <= steps.keys()
    assert set(steps.values()) == {4}
    for pattern, times in (("*.json*", 20), ("checkpoints/*-6/detllm.json", 40)):
        for name, seen in after_flips(finished, resume, pattern, times):
            assert seen in ((6, metrics), (4, metrics)), name


@pytest.mark.parametrize("part", ["model", "checkpoints/checkpoint-6"])
def test_a_changed_model_is_never_loaded(finished, part):
    loaded = dict(after_flips(finished / part, lambda: resolve(str(finished / part)), times=2))
    assert not loaded.keys() & {
        "model.safetensors", "config.json", "generation_config.json", "tokenizer.json",
        "tokenizer_config.json", "chat_template.jinja", "job.yaml",
    }  # fmt: skip
    assert ("optimizer.pt" in loaded) == (part != "model")


@pytest.fixture
def load(tmp_path, tokenizer):
    tiny.write_jsonl(tmp_path / "rows.jsonl", [{"text": r["prompt"]} for r in tiny.rows(30)])

    def call(source, **more):
        data = {"train": str(tmp_path / source), "cache": str(tmp_path / "cache"), **more}
        return prepare(
            Data.model_validate(data), EncodingConfig(tokenizer, None, 32, "drop", False)
        )

    return call


def tokens(data):
    return [
        ([source.part[i].input_ids.tolist() for i in range(len(source.part))], source.account)
        for source in data.train + data.validation
    ]


def test_a_damaged_cache_is_rebuilt(load, tmp_path, capfd):
    expected = tokens(load("rows.jsonl"))
    seen = list(after_flips(tmp_path / "cache", lambda: tokens(load("rows.jsonl")), times=3))
    assert len(seen) >= 12 and all(found == expected for _, found in seen)
    assert "It is made again" in capfd.readouterr().err


def test_damaged_prepared_data_is_refused(load, tmp_path):
    write_result(path_of(tmp_path / "prepared"), "prepared data", load("rows.jsonl").save)
    expected = tokens(load("prepared"))
    for name, found in after_flips(tmp_path / "prepared", lambda: tokens(load("prepared"))):
        assert (name, found) == ("detllm_result.json", expected)
    flip(next(tmp_path.glob("prepared/train/*.arrow")), random.Random(0))
    with pytest.raises(UserError, match=r"prepared is damaged: train/data.*arrow"):
        load("prepared")


def test_columns_are_refused_where_only_prepared_data_would_get_them(load, tmp_path):
    write_result(path_of(tmp_path / "prepared"), "prepared data", load("rows.jsonl").save)
    with pytest.raises(UserError, match=r"data\.columns: .* is prepared already"):
        load("prepared", columns={"text": "body"})
    raw = tiny.write_jsonl(tmp_path / "raw.jsonl", [{"body": "the lamp is late"}])
    assert load("prepared", columns={"text": "body"}, validation=str(raw)).validation


@pytest.mark.parametrize("is_finished", [False, True])
def test_inference_never_gives_changed_rows(tmp_path, is_finished):
    records = [RowResult(n, [{"completion": f"re {n}"}], tokens=n) for n in range(9)]
    place = OutputStore(SimpleNamespace(config={}, ephemeral=False), str(tmp_path), "")
    ledger = Ledger(place, "out.jsonl", {"model": "tiny"})

    def complete():
        if (summary := ledger.open()) is None:
            done = ledger.done(9)
            ledger.add([record for record in records if not done[record.row]])
            summary = ledger.finish(9)
        return summary, ledger.results()

    ledger.open()
    ledger.add(records[:3])
    ledger.add(records[5:])
    if is_finished:
        complete()
    expected = Summary(rows=9, tokens=36, outputs=9), [record.outputs[0] for record in records]
    seen = [found for _, found in after_flips(tmp_path, complete, times=15)]
    assert all(found == expected for found in seen)
    assert is_finished or len(seen) >= 40  # Unfinished work is mended, and not refused.


def test_a_damaged_ledger_of_rungs_changes_no_verdict(tmp_path):
    def judge(trial, loss):
        return judge_at_rungs(tmp_path / "rungs.json", Searcher.parse(ASHA), 0, trial, 1, loss)

    assert not judge("1", 2.5)
    assert all(stopped for _, stopped in after_flips(tmp_path, lambda: judge("2", 2.6), times=60))


def test_real_resumes_after_damage(run, tmp_path, finished):
    folder, rng = tmp_path / "run", random.Random(1)
    run("run", fault=pause_at(3)).ok()
    for name in ("checkpoints/checkpoint-3/optimizer.pt", "metrics.jsonl", "resumes.json"):
        flip(folder / name, rng)
    rows = tiny.rows(5, seed=1)
    tiny.write_jsonl(tmp_path / "valid.jsonl", [rows[0] | {"completion": "tent"}, *rows[1:]])
    run("run").refused("validation data")
    tiny.write_jsonl(tmp_path / "valid.jsonl", rows)
    log = run("run").ok().stderr
    assert "optimizer.pt does not match its checksum" in log and "Resuming at step 2" in log
    tiny.assert_same_run(folder, finished)

    flip(folder / "model/model.safetensors", rng)
    assert "model is damaged: model.safetensors" in run("run").ok().stderr
    tiny.assert_same_run(folder, finished)
    assert len(list(folder.glob("damaged-*/model/model.safetensors"))) == 1


@pytest.mark.slow
def test_a_real_resume_with_each_file_of_the_run_folder_damaged(run, tmp_path, finished):
    folder, rng = tmp_path / "run", random.Random(2)
    run("run", fault=pause_at(5)).ok()
    paused = shutil.copytree(folder, tmp_path / "paused")
    names = [path.name for path in sorted(paused.glob("[!.]*.*"))]
    for name in [*names, "checkpoints/checkpoint-5/model.safetensors"]:
        shutil.rmtree(folder)
        shutil.copytree(paused, folder)
        flip(folder / name, rng)
        result = run("run")
        if result.status:
            result.refused()
        else:
            tiny.assert_same_run(folder, finished)


def test_a_record_without_checksums_still_opens(finished, tmp_path):
    folder = shutil.copytree(finished, tmp_path / "run")
    for path in (folder / "run.json", folder / "checkpoints/checkpoint-6/detllm.json"):
        stored = json.loads(path.read_text())
        path.write_text(json.dumps({k: v for k, v in stored.items() if "checksum" not in k}))
    (folder / "metrics.jsonl").write_bytes(b"\0\xff\n" + (folder / "metrics.jsonl").read_bytes())
    with contextlib.closing(LocalTrial(folder, launch=None)) as trial:
        assert trial.starting_point().record.step == 6
    assert RunFolder(folder).read_metrics() == RunFolder(finished).read_metrics()


def test_resume_of_a_run_folder_takes_its_newest_sound_checkpoint(finished, tmp_path):
    folder = shutil.copytree(finished, tmp_path / "run")
    given = read_job_file(folder)["given"]
    assert find_checkpoint(str(folder), given)[1].step == 6
    flip(folder / "checkpoints/checkpoint-6/scheduler.pt", random.Random(0))
    assert find_checkpoint(str(folder), given)[1].step == 4
    with pytest.raises(UserError, match=r"scheduler\.pt does not match"):
        find_checkpoint(str(folder / "checkpoints/checkpoint-6"), given)

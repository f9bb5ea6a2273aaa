"""A result replaces only an unedited one of its own kind, and has one writer at a time."""

import functools
import json
import math
import os
import shutil
import signal
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from determined_llm.batch.writers import to_json
from determined_llm.runtime import output_store
from determined_llm.runtime.output_store import OutputStore
from determined_llm.storage import files
from determined_llm.storage.checksums import read_stored, write_stored
from determined_llm.utils import strict_json
from determined_llm.utils.trees import read_yaml
from tests.support import tiny
from tests.support.processes import detllm, start_detllm, until

LISTING = "detllm_result.json"


def contents(folder):
    paths = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def preparing(output, train="rows.jsonl"):
    settings = (f"output={output}", f"data.train={train}")
    flags = [word for setting in settings for word in ("--config", setting)]
    return ("run", "prepare.yaml", "--out", "../preparing", *flags)


def training_tokenizer(output):
    return ("tokenizer", "train", "--data", "words.txt", "--vocab-size", 300, "--out", output)


def exporting(output, source="run"):
    return ("export", source, "--to", output)


def evaluating(output, *flags):
    return ("evaluate", "--model", "export", "--data", "rows.csv", "--output", output, *flags)


def answering(output):
    flags = ("--input", "rows.csv", "--output", output, "--max-new-tokens", 2)
    return ("infer", "--model", "export", *flags)


SCORED = ("--metric", "exact_match", "--max-new-tokens", 2)


@pytest.fixture(scope="module")
def made(tmp_path_factory, model_dir):
    """A folder with one result of each kind."""
    folder = tmp_path_factory.mktemp("results") / "work"
    folder.mkdir()
    rows = tiny.rows(6)
    tiny.write_jsonl(folder / "rows.jsonl", rows)
    lines = (f"{row['prompt']},{row['completion']}\n" for row in rows)
    (folder / "rows.csv").write_text("prompt,completion\n" + "".join(lines))
    (folder / "words.txt").write_text("\n".join(f"{n} {n * 7919:x} lamp" for n in range(900)))
    job = tiny.job(folder, model_dir, training={"max_steps": 1})
    tiny.write_experiment(folder / "train.yaml", job)
    job = {"task": "prepare", "model": str(model_dir), "data": {"max_length": 64}}
    tiny.write_experiment(folder / "prepare.yaml", job, searcher={})
    for command in (
        ("run", "train.yaml", "--out", "run"),
        exporting("export"),
        preparing("prepared"),
        training_tokenizer("tokenizer"),
        evaluating("scores", *SCORED),
    ):
        detllm(*command, cwd=folder).ok()
    (folder / "link").symlink_to("run/model")
    return folder


@pytest.fixture
def work(made, tmp_path):
    return shutil.copytree(made, tmp_path / "work", symlinks=True)


def assert_refused(work, command, phrase):
    before = contents(work)
    detllm(*command, cwd=work).refused(phrase)
    assert contents(work) == before


def as_released(folder):
    """The listing that commit 0eef39b wrote had no kind, and no checksum of the card."""
    stored = read_stored(folder / LISTING)
    write_stored(folder / LISTING, {key: stored[key] for key in ("files", "checksums")})


COLLISIONS = [
    (exporting("run/model"), "belongs to the run"),
    (exporting("link"), "belongs to the run"),
    (exporting("run/checkpoints/new"), "belongs to the run"),
    (exporting("run/model/inside"), "belongs to the run"),
    (exporting("prepared"), "holds prepared data"),
    (exporting("tokenizer"), "holds a tokenizer"),
    (exporting("scores"), "holds other files"),
    (exporting("rows.csv"), "is a file"),
    (exporting("rows.csv/out"), "Cannot write to"),
    (exporting("export", source="export"), "what this job reads"),
    (exporting(".", source="export"), "what this job reads"),
    (exporting("export", source="tokenizer"), "holds an export"),
    (training_tokenizer("export"), "holds an export"),
    (("tokenizer", "merge", "export", "tokenizer", "--out", "tokenizer"), "what this job reads"),
    (preparing("export"), "holds an export"),
    (preparing("prepared", train="prepared"), "what this job reads"),
    (evaluating("run"), "belongs to the run"),
    (evaluating("export"), "holds an export"),
    (answering("run/model/answers.jsonl"), "belongs to the run"),
    (("run", "train.yaml", "--out", "export"), "holds an export"),
    (("init", "run/trials"), "belongs to the run"),
    (("compare", "run", "scores", "--out", "rows.jsonl"), "would be lost"),
    (("compare", "run", "scores", "--out", "scores/scores.html"), "no earlier comparison"),
    (("compare", "run", "scores", "--out", "run/report.html"), "belongs to the run"),
    (("best", 1, "--out", "train.yaml"), "would be lost"),
]


@pytest.mark.parametrize(
    ("command", "phrase"), COLLISIONS, ids=[" ".join(map(str, each)) for each, _ in COLLISIONS]
)
def test_a_colliding_output_is_refused_and_nothing_changes(work, command, phrase):
    assert_refused(work, command, phrase)


def test_the_kind_of_a_released_result_shows_in_its_files(work):
    shutil.copytree(work / "run/model", work / "fetched")
    for name in ("export", "prepared", "tokenizer"):
        as_released(work / name)
    assert_refused(work, exporting("fetched"), "holds a run's model")
    assert_refused(work, exporting("tokenizer"), "holds a tokenizer")
    assert_refused(work, training_tokenizer("export"), "holds an export")
    (work / "export/README.md").write_text("Mine.")
    for command in (exporting("export"), preparing("prepared"), training_tokenizer("tokenizer")):
        detllm(*command, cwd=work).ok()
    assert (work / "export/README.md").read_text() == "Mine."


def test_an_adapters_base_is_not_replaced_by_its_export(work):
    flags = ("--config", "model.name=export", "--config", "lora=true")
    detllm("run", "train.yaml", "--out", "adapter", *flags, cwd=work).ok()
    assert_refused(work, exporting("export", source="adapter"), "what this job reads")


def test_only_an_edited_card_is_kept_and_a_private_folder_stays_private(work, model_dir):
    card = work / "export/README.md"
    (work / "export").chmod(0o700)
    detllm(*exporting("export", source=model_dir), cwd=work).ok()
    assert "## Data" not in card.read_text() and (work / "export").stat().st_mode & 0o77 == 0
    card.write_text("Mine.")
    for _ in range(2):
        detllm(*exporting("export"), cwd=work).ok()
        assert card.read_text() == "Mine."
    tiny.assert_same_weights(work / "export", work / "run/model")


@pytest.mark.parametrize(
    ("name", "command"),
    [
        ("export/notes.txt", exporting("export")),
        ("export/generation_config.json", exporting("export")),
        ("scores/scores.json", evaluating("scores", *SCORED)),
        ("scores/answers.csv", evaluating("scores", *SCORED)),
        ("mine/scores.json", evaluating("mine")),
        ("mine/scores.html", evaluating("mine")),
        ("run/report.html", ("report", "run")),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_the_user_added_or_edited_is_not_lost(work, name, command):
    (work / name).parent.mkdir(exist_ok=True)
    with (work / name).open("a") as stream:
        stream.write('{"model": "mine", "errors": 0}')
    assert_refused(work, command, Path(name).name)


@pytest.mark.parametrize("has_record", [True, False])
def test_scores_and_pages_replace_their_own_kind(work, has_record):
    compare = ("compare", "run", "scores")
    detllm(*compare, cwd=work).ok()
    (work / "scores/notes.txt").write_text("Mine.")
    if not has_record:  # As commit 0eef39b left them.
        (work / "scores/detllm_scores.json").unlink()
        (work / "scores/losses.jsonl").unlink()
        for page in (work / "scores/scores.html", work / "compare.html"):
            page.write_text(page.read_text().rpartition("\n<!--")[0])
    detllm(*evaluating("scores", "--metric", "token_f1", "--max-new-tokens", 2), cwd=work).ok()
    detllm(*compare, cwd=work).ok()
    assert "token_f1" in (work / "compare.html").read_text()
    assert (work / "scores/notes.txt").read_text() == "Mine."


def know_one_search():
    from determined_llm.records.results import TrialResult
    from determined_llm.runtime import experiments

    search = SimpleNamespace(config={"searcher": {"name": "grid", "metric": "eval_loss"}})
    search.results = lambda: [TrialResult(1, {"rate": 0.1}, "completed", 2, 1.5)]
    experiments.RemoteExperiment = lambda _: search


def test_best_replaces_its_own_files_until_they_are_edited(tmp_path):
    best = functools.partial(detllm, "best", 1, cwd=tmp_path, before=know_one_search)
    best().ok()
    best().ok()
    file = tmp_path / "best.yaml"
    assert read_yaml(file)["hyperparameters"] == {"rate": 0.1}
    file.write_text(edited := file.read_text().replace("rate: 0.1", "rate: 0.2"))
    best().refused("best.yaml exists")
    (tmp_path / "report.html").write_text("Mine.")
    best("--out", "other.yaml").refused("report.html exists")
    assert contents(tmp_path) == {"best.yaml": edited.encode(), "report.html": b"Mine."}


def wait_before_writing(signals):
    """Tell the test that the job is about to store something, and wait for its word."""

    def waiting(original):
        def call(*args):
            (signals / "waiting").touch()
            until((signals / "go").exists)
            return original(*args)

        return call

    files.publish_folder = waiting(files.publish_folder)
    OutputStore.writing = waiting(OutputStore.writing)


def start_waiting(command, work):
    before = functools.partial(wait_before_writing, work.parent)
    job = start_detllm(*command, cwd=work, before=before)
    until(lambda: (work.parent / "waiting").exists() or job.process.exitcode is not None)
    assert job.process.exitcode is None, job.output()
    return job


@pytest.mark.parametrize(
    "command",
    [
        exporting("export"),
        pytest.param(preparing("new"), marks=pytest.mark.slow),
        pytest.param(evaluating("new"), marks=pytest.mark.slow),
        answering("new.jsonl"),
    ],
    ids=["export", "prepare", "evaluate", "infer"],
)
def test_one_writer_holds_an_output_until_it_dies(work, command):
    first = start_waiting(command, work)
    second = [word if word != "../preparing" else "../other" for word in command]
    detllm(*second, cwd=work).refused("Another job is writing")
    os.kill(first.process.pid, signal.SIGKILL)
    first.wait()
    detllm(*second, cwd=work).ok()
    assert [path.name for path in work.rglob(".*") if path.parent.name != "run"] == []


def test_a_file_that_appears_while_rows_are_answered_is_not_lost(work):
    job = start_waiting(answering("new.jsonl"), work)
    (work / "new.jsonl").write_text("Mine.")
    (work.parent / "go").touch()
    job.wait().refused("would be lost")
    assert (work / "new.jsonl").read_text() == "Mine."


@pytest.mark.parametrize("failing", [1, 2])
def test_a_failed_swap_leaves_the_earlier_folder(tmp_path, monkeypatch, failing):
    target, original, renames = tmp_path / "out", Path.rename, []
    files.write_text(target / "a", "old")

    def rename(self, other):
        renames.append(other)
        if len(renames) == failing:
            raise OSError("Input/output error")
        return original(self, other)

    monkeypatch.setattr(Path, "rename", rename)
    with pytest.raises(OSError, match="Input"), files.building_folder(target) as folder:
        (folder / "a").write_text("new")
    assert contents(tmp_path) == {"out/a": b"old"}


def test_a_folder_that_a_kill_left_aside_comes_back(work):
    (work / "export/README.md").write_text("Mine.")
    (work / "export").rename(work / ".export.replaced")
    detllm(*exporting("export"), cwd=work).ok()
    assert (work / "export/README.md").read_text() == "Mine." and not any(work.glob(".*"))


def strictly(text):
    return json.loads(text, parse_constant=lambda name: pytest.fail(f"{name} is no JSON"))


TEXTS = st.text('NaIfinty"\\ ', max_size=6) | st.sampled_from(["NaN", '"Infinity', "-Infinity\\"])
NUMBERS = st.floats() | st.sampled_from([math.nan, math.inf, -math.inf])


@given(st.dictionaries(TEXTS, st.lists(TEXTS | NUMBERS, max_size=4), max_size=4))
def test_stored_json_is_valid_and_loses_only_nan(tmp_path_factory, value):
    expected = {key: [item if item == item else None for item in value[key]] for key in value}
    path = tmp_path_factory.getbasetemp() / "stored.json"
    write_stored(path, {"value": value})
    assert strictly(path.read_text())["value"] == read_stored(path)["value"] == expected
    assert strictly(strict_json.dumps(value)) == strictly(to_json(value)) == expected


def overflow_perplexity():
    from determined_llm.evaluation import perplexity

    original = perplexity.summarize
    perplexity.summarize = lambda rows: original(rows) | {"perplexity": math.inf}


def test_a_score_that_is_not_finite_is_null(work):
    printed = detllm(*evaluating("new", "--json"), cwd=work, before=overflow_perplexity).ok().stdout
    assert strictly(printed) == strictly((work / "new/scores.json").read_text())
    assert strictly(printed)["perplexity"] is None
    assert "not finite" in (work / "new/scores.html").read_text()


@pytest.mark.parametrize("mode", [0o777, 0o1777, 0o2770])
def test_all_users_of_the_checkpoint_storage_can_keep_results_there(tmp_path, monkeypatch, mode):
    tmp_path.chmod(mode)
    info = SimpleNamespace(trial=SimpleNamespace(trial_id=7))
    monkeypatch.setattr(output_store, "cluster_info", lambda: info)
    config = {"checkpoint_storage": {"type": "directory", "container_path": str(tmp_path)}}
    store = OutputStore(SimpleNamespace(ephemeral=True, config=config), None, "export")
    assert store.folder == tmp_path / "detllm-outputs/trial-7/export"
    assert (tmp_path / "detllm-outputs").stat().st_mode & 0o7777 == mode

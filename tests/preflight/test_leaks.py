"""What Determined's own reader uploads from a folder that `init` wrote."""

import contextlib
import functools
import io
import json
import shutil
from pathlib import Path

import pytest
from determined.common import context
from hypothesis import given
from hypothesis import strategies as st

from determined_llm.runtime import detignore
from tests.support import tiny
from tests.support.processes import detllm

KEYS = [
    ".netrc", "key.pem", "id_rsa", ".aws/credentials", ".ssh/config", "hf_token.txt", "token",
    "data/server.key", "gcp-service-account.json", ".git-credentials", "prod.env", ".kube/config",
]  # fmt: skip


def uploaded(folder):
    with contextlib.redirect_stdout(io.StringIO()):
        return {item.path: item.mode for item in context.read_v1_context(folder)}


@pytest.fixture(scope="module")
def used(tmp_path_factory, model_dir):
    """The folder after the README's commands and more, and its upload before them."""
    top = tmp_path_factory.mktemp("leaks")
    rows = tiny.write_jsonl(top / "rows.jsonl", tiny.rows(12))
    rows.chmod(0o600)
    detllm("init", top / "work", "--model", model_dir, "--data", rows).ok()
    work, short = top / "work", ("--max-new-tokens", 2)
    job = work / "const.yaml"
    job.write_text(job.read_text().replace("num_train_epochs: 1", "max_steps: 1"))
    job.write_text(job.read_text().replace("samples: 4", "samples: 0"))
    before = uploaded(work)
    for command in (
        ("run", "const.yaml", "--out", "my [first] run"),
        ("export", "my [first] run", "--to", "merged"),
        ("infer", "--model", "merged", "--input", rows, "--output", "data/answers.csv", *short),
        ("evaluate", "--model", "merged", "--data", rows, "--output", "scores"),
        ("evaluate", "--model", "merged", "--data", rows, "--output", "."),
        ("compare", "my [first] run", "scores"),
    ):
        detllm(*command, cwd=work).ok()
    for name in KEYS:
        (work / name).parent.mkdir(exist_ok=True)
        (work / name).write_text("made up")
    return work, before


def test_neither_results_nor_credentials_are_uploaded(used):
    work, before = used
    assert uploaded(work).keys() == before.keys()
    assert before["data/rows.jsonl"] & 0o777 == 0o600
    package = (tiny.ROOT / "determined_llm").rglob("*.py")
    assert {str(path.relative_to(tiny.ROOT)) for path in package} <= before.keys()
    assert "models/llama/tokenizer.json" in before
    detllm("check", "const.yaml", cwd=work).ok()


def test_check_refuses_what_a_folder_without_these_rules_would_leak(used, tmp_path):
    work = shutil.copytree(used[0], tmp_path / "work")
    (work / ".detignore").unlink()
    results = ["my [first] run", "merged", "data/answers.csv", "data/answers.csv.parts"]
    results += ["scores/scores.json", "scores/windows.jsonl", "compare.html"]
    phrases = (f"- {name} would be uploaded" for name in KEYS + results)
    detllm("check", "const.yaml", cwd=work).refused(*phrases)


def test_a_result_that_the_job_reads_is_uploaded_or_check_says_so(used, tmp_path):
    work = shutil.copytree(used[0], tmp_path / "work")
    check = functools.partial(detllm, "check", "const.yaml", "--config", cwd=work)
    check("model.name=merged").refused("merged is not uploaded", "put a ! before")
    check("data.train=data").refused("data/answers.csv, of data, is not uploaded")
    rules = work / ".detignore"
    rules.write_text(rules.read_text().replace("\n/merged\n", "\n!/merged\n"))
    detllm("export", "my [first] run", "--to", "merged", cwd=work).ok()
    check("model.name=merged").ok()
    assert "merged/model.safetensors" in uploaded(work)


def test_init_keeps_a_folders_permissions_and_uploads_an_export_that_it_is_given(used, tmp_path):
    (data := tmp_path / "rows").mkdir(mode=0o700)
    tiny.write_jsonl(data / "a.jsonl", tiny.rows(12)).chmod(0o640)
    (data / ".netrc").write_text("made up")
    (work := tmp_path / "work").mkdir()
    detllm("init", work, "--model", used[0] / "merged", "--data", data).ok()
    modes = uploaded(work)
    assert [modes[name] & 0o777 for name in ("data/rows", "data/rows/a.jsonl")] == [0o700, 0o640]
    assert "models/merged/model.safetensors" in modes and "data/rows/.netrc" not in modes
    detllm("check", "pipeline.yaml", cwd=work).ok()


def print_instead_of_submitting():
    from determined_llm.cli import submitting

    submitting.master.connect = submitting.master.link_to = lambda *_: ""
    submitting.submit = lambda _, folder: print(json.dumps(uploaded(folder))) or 1


def test_a_job_from_flags_uploads_its_inputs_alone_with_their_permissions(used, tmp_path):
    model = shutil.copytree(used[0] / "merged", tmp_path / "model")
    (model / "model.safetensors").chmod(0o600)
    (model / "key.pem").write_text("made up")
    rows = used[0] / "data/rows.jsonl"
    flags = ("infer", "--model", model, "--cluster", "--input")
    modes = json.loads(detllm(*flags, rows, before=print_instead_of_submitting).ok().stdout)
    by_name = {Path(name).name: mode & 0o777 for name, mode in modes.items()}
    assert by_name["rows.jsonl"] == by_name["model.safetensors"] == 0o600
    assert "key.pem" not in by_name
    named_like_a_key = shutil.copy(rows, tmp_path / "token.json")
    detllm(*flags, named_like_a_key, before=print_instead_of_submitting).refused("is not uploaded")


@given(st.sets(st.text("a*?[]!#\\ é", min_size=1, max_size=4), min_size=2, max_size=5))
def test_a_result_of_any_name_is_left_out_alone(tmp_path_factory, names):
    folder = tmp_path_factory.mktemp("names")
    (folder / ".detignore").write_text("# No newline at the end.")
    for name in names:
        (folder / name).touch()
    detignore.leave_out(folder / min(names))
    assert uploaded(folder).keys() == names - {min(names)}


def test_the_shipped_rules_name_every_credential():
    assert set(detignore.CREDENTIALS) <= set((tiny.ROOT / ".detignore").read_text().splitlines())

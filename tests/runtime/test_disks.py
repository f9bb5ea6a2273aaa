"""A disk that is full or read-only ends every command with its cause and its place."""

import ctypes
import functools
import os
import resource
import subprocess

import pytest

from determined_llm.utils import outages
from determined_llm.utils.errors import Outage, UserError
from determined_llm.utils.trees import to_yaml
from tests.local.test_search import choice
from tests.runtime import test_outputs as outputs
from tests.runtime.servers import serving
from tests.runtime.test_outages import NAME, Hub, use_hub
from tests.runtime.test_outputs import contents, made, work  # noqa: F401
from tests.support import tiny
from tests.support.processes import detllm

_NEW_MOUNT_NAMESPACE = 0x20000


@pytest.fixture(scope="module")
def can_mount(tmp_path_factory):
    command = [
        "unshare",
        "--mount",
        "mount",
        "-t",
        "tmpfs",
        "none",
        tmp_path_factory.mktemp("disk"),
    ]
    try:
        subprocess.run(command, check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("this user cannot mount a tmpfs in a namespace of its own")


def mount_disk(folder, free_kb, then=None):
    """Only this process and its children see it. With None for `free_kb` it is read-only."""
    assert ctypes.CDLL(None).unshare(_NEW_MOUNT_NAMESPACE) == 0
    subprocess.run(["mount", "--make-rprivate", "/"], check=True)
    options = "ro" if free_kb is None else f"size={free_kb + 4}k"
    subprocess.run(["mount", "-t", "tmpfs", "-o", options, "none", folder], check=True)
    if free_kb is not None:
        (folder / "filler").write_bytes(b"0" * 4096)
    if then:
        then()


def write_jobs(folder, model):
    training = {"learning_rate": choice(0.01, 0.02), "max_steps": 1}
    searcher = {"name": "grid", "metric": "eval_loss"}
    job = tiny.job(folder, model, training=training)
    tiny.write_experiment(folder / "search.yaml", job, searcher=searcher, max_restarts=0)
    pipeline = {"task": "pipeline", "stages": [{"name": "tune", "config": "train.yaml"}]}
    (folder / "pipeline.yaml").write_text(to_yaml({"hyperparameters": pipeline}))


COMMANDS = {
    "export": outputs.exporting("disk/out"),
    "prepare": outputs.preparing("disk/out"),
    "tokenizer": outputs.training_tokenizer("disk/out"),
    "infer": outputs.answering("disk/out.jsonl"),
    "evaluate": outputs.evaluating("disk/out"),
    "init": ("init", "disk/out"),
    "compare": ("compare", "run", "scores", "--out", "disk/out.html"),
    "train": ("run", "train.yaml", "--out", "disk/out"),
    "search": ("run", "search.yaml", "--out", "disk/out"),
    "pipeline": ("run", "pipeline.yaml", "--out", "disk/out"),
}
# With some room, the write that fails is that of safetensors, tokenizers, pyarrow or torch.
CASES = [("export", 24), ("tokenizer", 4), ("prepare", 4), ("init", 64), ("train", 256)]
CASES += [(name, room) for name in ("train", "search", "pipeline") for room in (24, 96)]
CASES += [(name, room) for name in COMMANDS for room in (None, 0)]
QUICK = [*CASES[:4], ("export", None), ("compare", 0), ("pipeline", 0)]


@pytest.mark.usefixtures("can_mount")
@pytest.mark.parametrize(
    ("name", "free_kb"),
    [case if case in QUICK else pytest.param(*case, marks=pytest.mark.slow) for case in CASES],
)
def test_the_cause_and_the_place_are_named(work, model_dir, name, free_kb):  # noqa: F811
    write_jobs(work, model_dir)
    (work / "disk").mkdir()
    before = functools.partial(mount_disk, work / "disk", free_kb)
    result = detllm(*COMMANDS[name], cwd=work, before=before)
    message = result.stderr.rpartition("detllm: error:")[2]
    assert result.status and "Traceback" not in result.stderr, result.stderr
    assert ("is read-only" if free_kb is None else "the disk is full") in message, result.stderr
    assert "disk/out" in message and "HF_TOKEN" not in message


@pytest.mark.usefixtures("can_mount")
def test_a_full_disk_under_the_hubs_cache_is_not_blamed_on_the_token(tmp_path, model_dir):
    (disk := tmp_path / "disk").mkdir()
    with serving(Hub(model_dir)) as url:
        before = functools.partial(mount_disk, disk, 40, functools.partial(use_hub, url, disk))
        result = detllm("export", NAME, "--to", tmp_path / "out", before=before)
    assert "HF_TOKEN" not in result.refused("the disk is full", str(disk)).stderr


def limit_file_size(size):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


@pytest.mark.parametrize(
    "command",
    [outputs.exporting("export"), outputs.training_tokenizer("tokenizer"), ("report", "run")],
    ids=lambda command: command[0],
)
def test_a_failed_write_leaves_the_earlier_result(work, command):  # noqa: F811
    before = contents(work)
    limit = functools.partial(limit_file_size, 4000)
    detllm(*command, cwd=work, before=limit).refused("the disk is full", command[-1])
    assert contents(work) == before


def test_a_folder_without_permission_is_named_and_a_quoted_row_is_no_full_disk():
    with pytest.raises(Outage, match="Cannot use work/out: Permission"), outages.recognizing():
        raise PermissionError(13, os.strerror(13), "work/.out.partial")
    with pytest.raises(UserError, match=r"^line 3"), outages.recognizing():
        raise UserError("line 3: 'No space left on device' is no label.")

"""`detllm export`, to a folder, to DVC and to a small hub on loopback."""

import base64
import functools
import hashlib
import json
import math
import shutil
import subprocess
import sys

import pytest
import torch
from huggingface_hub import ModelCard
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from determined_llm.models import gguf
from determined_llm.tasks import export
from tests.runtime.servers import serving
from tests.runtime.test_outages import use_hub
from tests.support import tiny
from tests.support.processes import detllm


def test_an_adapter_becomes_one_plain_folder_with_a_card(run, tmp_path):
    run("run", "lora.r=4", "name=<b>mine</b>").ok()
    assert (
        "changed the loss by 0.000%"
        in detllm("export", tmp_path / "run", "--to", tmp_path / "out").ok().stdout
    )
    stored = [*tmp_path.glob("out/*"), *tmp_path.glob("run/checkpoints/*/*.safetensors")]
    assert {path.stat().st_mode for path in stored} == {(tmp_path / "run/job.yaml").stat().st_mode}
    merged, ids = AutoModelForCausalLM.from_pretrained(tmp_path / "out"), torch.tensor([[5, 6, 7]])
    adapted = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "run/model")
    torch.testing.assert_close(merged(ids).logits, adapted(ids).logits)
    assert not list(tmp_path.glob("out/adapter*"))
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "out")
    assert tokenizer.chat_template == tiny.CHATML
    assert tokenizer.convert_tokens_to_ids("<|im_end|>") in merged.generation_config.eos_token_id

    card = ModelCard.load(tmp_path / "out/README.md").text
    loss = tiny.curve(tmp_path / "run", "validation", "eval_loss")[-1][1]
    for part in ("Base: `llama`", "| `train.jsonl` | 11 |", f"{loss:.4f} |", "# `<b>mine</b>`"):
        assert part in card
    assert str(tmp_path.parent) not in card
    detllm("export", tmp_path / "run", "--to", tmp_path / "run").refused("holds other files")


@pytest.mark.slow
def test_dvc_with_a_local_remote(tmp_path, model_dir, tokenizer):
    project = tmp_path / "project"
    project.mkdir()

    def dvc(*arguments):
        subprocess.run([sys.executable, "-m", "dvc", *arguments], cwd=project, check=True)

    detllm("export", model_dir, "--to", project / "model", "--dvc").refused("dvc init")
    dvc("init", "--no-scm")
    dvc("remote", "add", "--default", "store", tmp_path / "remote")
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    for source, name in ((model_dir, "model"), (tmp_path / "tokenizer", "tokenizer")):
        assert (
            "and pushed it" in detllm("export", source, "--to", project / name, "--dvc").ok().stderr
        )
    for name in ("model", "tokenizer", ".dvc/cache"):
        shutil.rmtree(project / name)
    dvc("pull")
    tiny.assert_same_weights(project / "model", model_dir)
    assert AutoTokenizer.from_pretrained(project / "tokenizer").get_vocab() == tokenizer.get_vocab()


class Hub:
    """One repository, as the real client sees it. `private` is None until it exists."""

    def __init__(self, private=None, files=()):
        self.private, self.files, self.commits = private, dict(files), 0

    def __call__(self, request):
        path, commit = request.path.partition("?")[0], f"{self.commits:040}"
        url = f"http://{request.headers['Host']}/team/mine"
        if path.endswith("repos/create"):
            if self.private is not None:
                return 409, {"url": url, "error": "It exists."}
            asked = json.loads(request.body)
            self.private = bool(asked.get("private") or asked.get("visibility") == "private")
            return 200, {"url": url}
        if path.endswith("validate-yaml"):
            return 200, {}
        if path.endswith("whoami-v2"):
            return 200, {"name": "team"}
        if self.private is None or "team/mine" not in path:
            return 404, b"", {"X-Error-Code": "RepoNotFound"}
        if "/tree/" in path:
            return 200, [{"type": "file", "path": n, "size": 1, "oid": "0"} for n in self.files]
        if "/resolve/" in path:
            content = self.files[path.rpartition("/")[2]]
            return (
                200,
                content,
                {"X-Repo-Commit": commit, "ETag": hashlib.sha1(content).hexdigest()},
            )
        if "/preupload/" in path:
            plain = {"uploadMode": "regular", "shouldIgnore": False}
            return 200, {"files": [file | plain for file in json.loads(request.body)["files"]]}
        if "/commit/" in path:
            self._commit(map(json.loads, request.body.splitlines()))
            return 200, {"commitUrl": f"{url}/commit/{commit}", "commitOid": commit}
        return 200, {"id": "team/mine", "private": self.private, "sha": commit}

    def _commit(self, lines):
        self.commits += 1
        for line in lines:
            if line["key"] == "file":
                self.files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            elif line["key"] == "deletedFile":
                del self.files[line["value"]["path"]]


def push(hub, source, folder, *flags, name="team/mine", prepare=use_hub):
    with serving(hub) as url:
        before = functools.partial(prepare, url, folder.parent / "hub-cache")
        env = {"HF_TOKEN": "hf_notReal"}
        result = detllm(
            "export", source, "--to", folder, "--hub", name, *flags, before=before, env=env
        )
    assert "hf_notReal" not in result.stderr
    return result


def files_to_push(folder):
    paths = set(folder.iterdir()) - {folder / "trained_prompts.npz"}
    return {path.name: path.read_bytes() for path in paths}


def test_a_new_repository_is_private_and_a_card_edited_there_stays(tmp_path, model_dir):
    hub, out = Hub(), tmp_path / "out"
    push(hub, model_dir, out, name="mine").ok()
    assert hub.private and hub.files == files_to_push(out)
    push(hub, shutil.copytree(model_dir, tmp_path / "other"), out).ok()
    assert b"Base: `other`" in hub.files["README.md"]
    hub.files["README.md"] += b"Edited on the Hub."
    push(hub, model_dir, out).ok()
    assert hub.files["README.md"].endswith(b"Edited on the Hub.")


def test_a_public_repository_is_refused_unless_told(tmp_path, model_dir):
    hub = Hub(private=False)
    push(hub, model_dir, tmp_path / "out").refused("team/mine is public", "--public")
    assert not hub.files and not (tmp_path / "out").exists()
    push(hub, model_dir, tmp_path / "out", "--public").ok()
    assert "model.safetensors" in hub.files
    detllm("export", model_dir, "--to", tmp_path / "out", "--public").refused("--public: only")


def test_one_commit_removes_stale_weights_and_nothing_else(tmp_path, model_dir, tokenizer):
    stale = ["adapter_config.json", "adapter_model.safetensors", "model.safetensors.index.json"]
    stale += ["model-00001-of-00002.safetensors", "pytorch_model.bin", "model.gguf", "Modelfile"]
    users = dict.fromkeys(
        [".gitattributes", "README.md", "notes.bin", "v1/model.safetensors"], b"1"
    )
    hub = Hub(private=True, files=dict.fromkeys(stale, b"old") | users)
    push(hub, model_dir, tmp_path / "out").ok()
    exported = files_to_push(tmp_path / "out")
    assert hub.commits == 1 and hub.files == exported | users
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    push(hub, tmp_path / "tokenizer", tmp_path / "words").ok()
    assert hub.files["model.safetensors"] == exported["model.safetensors"]


def use_hub_and_converter(names, *hub):
    """The converter is a stand-in, which writes files of these names."""
    use_hub(*hub)
    gguf.Gguf.__init__ = lambda *_: None
    gguf.Gguf.check = lambda *_: None
    gguf.Gguf.add_to = lambda _, folder, spec: [(folder / name).write_text("1") for name in names]
    export.require_gguf_head = lambda *_: None


@pytest.mark.slow
def test_a_new_gguf_file_loses_our_old_modelfile_and_keeps_the_users(tmp_path, model_dir):
    hub = Hub(private=True)

    def push_gguf(folder, *names):
        prepare = functools.partial(use_hub_and_converter, ["model.gguf", *names])
        push(hub, model_dir, tmp_path / folder, "--gguf", "f32", prepare=prepare).ok()

    push_gguf("a", "Modelfile")
    assert "Modelfile" in hub.files
    push_gguf("b")
    assert "Modelfile" not in hub.files
    hub.files["Modelfile"] = b"mine"
    push_gguf("c")
    assert hub.files["Modelfile"] == b"mine"


@pytest.mark.parametrize(("value", "dtype"), [(math.nan, "float32"), (1e5, "float16")])
def test_weights_that_are_not_finite_are_not_exported(tmp_path, model_dir, value, dtype):
    source = shutil.copytree(model_dir, tmp_path / "source")
    weights = load_file(source / "model.safetensors")
    weights["model.norm.weight"][3] = value
    save_file(weights, source / "model.safetensors", metadata={"format": "pt"})
    detllm("export", source, "--to", tmp_path / "new/out", "--dtype", dtype).refused("not finite")
    assert [path.name for path in tmp_path.iterdir()] == ["source"]

"""Data in shards: its order, its independence of the slots, and object storage."""

import base64
import contextlib
import functools
import io
import json
import math
import os
import pickle
import shutil
import signal
import socket
import subprocess
from unittest import mock

import datasets
import pytest
import requests
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM

from determined_llm.config.data import Source
from determined_llm.config.validation import validate_job
from determined_llm.data.reading.json_rows import read_json
from determined_llm.data.reading.sources import OpenSource, open_source
from determined_llm.data.tokens.order import WindowedOrder
from determined_llm.data.tokens.shard_writer import ShardWriter, cut_into_stretches
from determined_llm.storage import buckets, paths
from determined_llm.storage.listing import building_listed_folder
from determined_llm.training.inputs import load_inputs
from determined_llm.utils.errors import Outage, UserError
from tests.support import faults, tiny
from tests.support.processes import detllm, free_port, until

SHARDS = st.lists(st.integers(1, 9), min_size=1, max_size=50)


@given(st.lists(SHARDS, min_size=1, max_size=3), st.booleans(), st.integers(0, 10**6))
def test_an_epoch_holds_each_example_once_and_any_place_is_found_alone(sources, shuffle, epoch):
    sizes = list(map(sum, sources))
    order = WindowedOrder(sources, sizes, 1, shuffle)
    found = [order.find(epoch, place)[:2] for place in range(sum(sizes))]
    assert sorted(found) == [(n, row) for n, size in enumerate(sizes) for row in range(size)]
    assert shuffle or found == sorted(found)
    assert (
        WindowedOrder(sources, sizes, 1, shuffle).find(epoch, len(found) // 2)[:2]
        == found[len(found) // 2]
    )


def corpus(folder):
    folder.mkdir()
    for number, count in enumerate((200, 3, 60)):
        rows = [{"text": row["prompt"]} for row in tiny.rows(count, seed=number)]
        tiny.write_jsonl(folder / f"{number}.jsonl", rows)
    return folder


def preparing(folder, model, source, output, **options):
    data = {"train": str(source), "max_length": 32, "shard_mb": 0.004}
    job = {"task": "prepare", "prepare_for": "pretrain", "model": str(model), "data": data}
    file = tiny.write_experiment(
        folder / "prepare.yaml", job | {"output": str(output)}, searcher={}
    )
    slots = options.pop("slots")
    return detllm("run", file, "--out", folder / f"runs/{slots}", "--slots", slots, **options)


def kill_after_shards(count):
    original, done = ShardWriter._write_record, []

    def note(self, *args):
        if os.environ.get("RANK") == "1" and len(done) == count:
            os.kill(os.getpid(), signal.SIGKILL)
        done.append(1)
        return original(self, *args)

    ShardWriter._write_record = note


def test_the_result_is_one_on_any_slots_and_after_a_kill(tmp_path, model_dir):
    source, cores = corpus(tmp_path / "corpus"), {"RAYON_NUM_THREADS": "2"}
    preparing(tmp_path, model_dir, source, tmp_path / "one", slots=1, env=cores).ok()
    options = {"slots": 2, "env": cores}
    kill = functools.partial(kill_after_shards, 3)
    assert (
        preparing(tmp_path, model_dir, source, tmp_path / "two", before=kill, **options).status
        == 137
    )
    assert not (tmp_path / "two").exists()
    log = preparing(tmp_path, model_dir, source, tmp_path / "two", **options).ok().stderr
    assert "finished before" in log
    one, two = (
        {p.relative_to(f): p.read_bytes() for p in f.rglob("*.*")}
        for f in (tmp_path / "one", tmp_path / "two")
    )
    assert one == two and len(one) > 20
    stored, tokenizer = datasets.load_from_disk(tmp_path / "two"), tiny.tokenizer()
    texts = [json.loads(line)["text"] for path in source.iterdir() for line in path.open()]
    tokens = sum(len(tokenizer.encode(text)) + 1 for text in texts)
    kept = sum(sum(split["length"]) for split in stored.values())
    assert tokens - len(one) <= kept <= tokens and len(stored["validation"])


@pytest.mark.parametrize("fraction", [0.3, -0.3])
def test_a_fraction_picks_the_same_rows_in_shards(tmp_path, fraction):
    source = Source(path=str(corpus(tmp_path / "corpus")), fraction=fraction)
    opened = open_source(source, "data.train", "train")
    cut = cut_into_stretches(opened, "data.train", "train", 1000, holds_out=False)
    rows = [row.fields for each in cut for row in each.opened.rows(lambda _: True)]
    texts = [json.loads(line) for path in sorted(opened.paths) for line in path.open()]
    picked = {math.floor(n * 10 / 3 + 1e-9) for n in range(len(texts))}
    assert rows == [row for n, row in enumerate(texts) if (n in picked) == (fraction > 0)]


def test_a_download_of_several_files_gives_each_row_once(tmp_path):
    records = tiny.rows(40)
    datasets.Dataset.from_list(records).save_to_disk(tmp_path, num_shards=4)
    half = datasets.load_from_disk(tmp_path).select(range(20))
    source = Source(path="someone/rows", split="train[:50%]")
    opened = OpenSource(source, list(paths.path_of(tmp_path).glob("*.arrow")), hub_dataset=half)
    cut = cut_into_stretches(opened, "data.train", "train", 1000, holds_out=False)
    assert [row.fields for each in cut for row in each.opened.rows(lambda _: True)] == records[:20]


@contextlib.contextmanager
def program(name, port, *arguments, cwd):
    if not (path := shutil.which(name)):
        pytest.skip(f"{name} is not on PATH")
    with subprocess.Popen(
        [path, *map(str, arguments)], cwd=cwd, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as server:
        try:
            until(lambda: socket.socket().connect_ex(("127.0.0.1", port)) == 0, 60, pause=0.1)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.kill()


@contextlib.contextmanager
def s3(folder):
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", port=0, verbose=False)
    server.start()
    url = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    requests.put(f"{url}/bucket", timeout=9).raise_for_status()
    yield {
        "AWS_ENDPOINT_URL": url,
        "AWS_ACCESS_KEY_ID": "a",
        "AWS_SECRET_ACCESS_KEY": "made-up-secret",
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    server.stop()


@contextlib.contextmanager
def gs(folder):
    port = free_port()
    options = ["-scheme", "http", "-host", "127.0.0.1", "-port", port, "-backend", "memory"]
    options += ["-external-url", f"http://127.0.0.1:{port}"]
    with program("fake-gcs-server", port, *options, cwd=folder) as url:
        requests.post(f"{url}/storage/v1/b", json={"name": "bucket"}, timeout=9).raise_for_status()
        yield {"STORAGE_EMULATOR_HOST": url}


@contextlib.contextmanager
def az(folder):
    port, key = free_port(), base64.b64encode(b"made-up-secret").decode()
    options = [
        "--blobHost",
        "127.0.0.1",
        "--blobPort",
        port,
        "--skipApiVersionCheck",
        "--disableTelemetry",
    ]
    with (
        mock.patch.dict(os.environ, AZURITE_ACCOUNTS=f"tests:{key}"),
        program("azurite-blob", port, *options, cwd=folder) as url,
    ):
        login = f"AccountName=tests;AccountKey={key};BlobEndpoint={url}/tests"
        variables = {"AZURE_STORAGE_CONNECTION_STRING": login}
        with mock.patch.dict(os.environ, variables):
            buckets.client("az", "bucket").create_dir("bucket")
        yield variables


@pytest.mark.parametrize(
    "storage",
    [
        pytest.param(s3, marks=pytest.mark.slow),
        *(pytest.param(each, marks=pytest.mark.long) for each in (gs, az)),
    ],
)
def test_from_rows_to_an_export_with_nothing_copied_by_hand(run, tmp_path, model_dir, storage):
    with storage(tmp_path) as variables, mock.patch.dict(os.environ, variables):
        bucket = paths.path_of(f"{storage.__name__}://bucket")
        for folder, name in ((corpus(tmp_path / "corpus"), "corpus"), (model_dir, "base")):
            for path in folder.iterdir():
                (bucket / name / path.name).upload(path)
        env = variables | {
            "DETLLM_CACHE": str(tmp_path / "cache"),
            "DETLLM_CACHE_GB": "2e-5",
            "RAYON_NUM_THREADS": "2",
        }
        places = (tmp_path, bucket / "base", bucket / "corpus/*.jsonl", bucket / "tokens")
        kill = functools.partial(kill_after_shards, 3)
        assert preparing(*places, slots=2, env=env, before=kill).status == 137
        job = ["task=pretrain", f"model={bucket}/base", f"data={{train: '{bucket}/tokens'}}"]
        job += ["training.max_steps=6", "global_batch_size=24"]
        launch = functools.partial(detllm, env=env)
        run("early", *job, launch=launch).refused("not whole yet")
        assert "finished before" in preparing(*places, slots=2, env=env).ok().stderr

        (bucket / "tokens/mine.json").upload(model_dir / "config.json")
        preparing(*places, slots=2, env=env).ok()
        assert (bucket / "tokens/mine.json").is_file()

        run("run", *job, launch=launch, fault=faults.pause_at(3)).ok()
        log = run("run", *job, launch=launch).ok().stderr
        assert 0 < sum(p.stat().st_size for p in tmp_path.glob("cache/shards/*.arrow")) <= 2e4
        preparing(tmp_path, model_dir, tmp_path / "corpus", tmp_path / "tokens", slots=1).ok()
        run("local", *job, f"model={model_dir}", f"data.train={tmp_path}/tokens").ok()
        tiny.assert_same_run(tmp_path / "run", tmp_path / "local")

        log += launch("export", tmp_path / "run", "--to", bucket / "export").ok().stderr
        with (bucket / "export").reading() as copy:
            tiny.assert_same_weights(copy, tmp_path / "run/model")
            AutoModelForCausalLM.from_pretrained(copy)
        launch("export", tmp_path / "run", "--to", bucket / "export").refused("holds files")
    assert "made-up-secret" not in log and "shards" in launch("cache").ok().stdout
    (tmp_path / "cache/mine.txt").write_text("It is not ours.")
    assert "holds 0.000 GB" in launch("cache", "--prune").ok().stdout
    assert not [*tmp_path.glob("cache/**/*.arrow")] and (tmp_path / "cache/mine.txt").exists()


@pytest.mark.slow
def test_a_holdout_of_a_small_remote_folder_reaches_spawned_loaders(tmp_path, model_dir):
    rows = tiny.write_jsonl(tmp_path / "rows.jsonl", tiny.rows(40))
    job = {"task": "prepare", "prepare_for": "sft", "model": str(model_dir)}
    job |= {"data": {"train": str(rows), "validation": False}, "output": "s3://bucket/small"}
    with s3(tmp_path) as variables, mock.patch.dict(os.environ, variables):
        file = tiny.write_experiment(tmp_path / "job.yaml", job, searcher={"name": "single"})
        detllm("run", file, "--out", tmp_path / "run", env=variables).ok()
        data = {"train": job["output"], "holdout": 0.25, "cache": str(tmp_path / "cache")}
        training = validate_job({"task": "sft", "model": str(model_dir), "data": data}, {}, 1)
        (held_out,) = load_inputs(training).data.validation
        copy = pickle.loads(pickle.dumps(held_out.part))
        assert len(copy) == 10 and list(copy[0].input_ids) == list(held_out.part[0].input_ids)


@pytest.mark.slow
def test_preparing_leaves_a_models_weights_in_their_bucket(tmp_path, model_dir):
    with building_listed_folder(tmp_path / "base") as folder:
        shutil.copytree(model_dir, folder, dirs_exist_ok=True)
    with s3(tmp_path) as variables, mock.patch.dict(os.environ, variables):
        base = paths.path_of("s3://bucket/base")
        for path in (tmp_path / "base").iterdir():
            (base / path.name).upload(path)
        env = variables | {"DETLLM_CACHE": str(tmp_path / "cache")}
        source = corpus(tmp_path / "corpus")
        preparing(tmp_path, base, source, tmp_path / "tokens", slots=1, env=env).ok()
    fetched = {path.name for path in tmp_path.glob("cache/downloads/*/*")}
    assert fetched == {path.name for path in model_dir.iterdir()} - {"model.safetensors"}


@pytest.mark.parametrize("name", ["s3://id:hid/den@bucket/a.jsonl", "az://c/a.jsonl?sv=1&sig=hid"])
def test_a_login_in_an_address_is_refused_and_not_shown(name):
    with pytest.raises(UserError, match="keep credentials in the environment") as raised:
        validate_job({"task": "sft", "model": "any", "data": {"train": name}}, {}, 1)
    assert "hid" not in str(raised.value)


def test_an_outage_in_mid_file_is_no_bad_row():
    class Failing(io.StringIO):
        def read(self, size=-1):
            if self.tell() > 2**20:
                raise Outage("503")
            return super().read(size)

    stream = Failing((json.dumps({"text": "a" * 999}) + "\n") * 5000)
    with pytest.raises(Outage):
        assert not any(row.problem for row in read_json(stream, "rows.jsonl", lambda _: True))

"""Object storage that rejects, shortens or delays what it is sent."""

import contextlib
import functools
import json
import os
import re
import resource
import time
from unittest import mock

import pytest
import requests

from determined_llm.runtime.folders import write_result
from determined_llm.storage import paths
from determined_llm.utils.errors import Outage, UserError
from tests.data.test_shards import az, gs, s3
from tests.runtime.servers import serving
from tests.support import tiny
from tests.support.processes import Process, detllm

REJECTION = 400, b"<Error><Code>InvalidRequest</Code><Message>No.</Message></Error>"
DENIAL = 403, b"<Error><Code>AccessDenied</Code><Message>No.</Message></Error>"
# What marks a request that carries a part, and one that completes an upload.
PARTS = {"s3": "PUT .*partNumber=", "gs": "PUT .*upload_id=", "az": "PUT .*comp=block($|&)"}
COMPLETIONS = {"s3": "POST .*uploadId=", "gs": PARTS["gs"], "az": "PUT .*comp=blocklist"}
_OF_ONE_HOP = ("expect", "transfer-encoding")


class Proxy:
    """Stands before a real server. `fault(request)` may answer in its place, or change the body."""

    def __init__(self, server):
        self.server, self.fault, self.failed = server, None, 0

    def __call__(self, request):
        if self.fault and (answer := self.fault(request)):
            self.failed += 1
            return answer
        headers = {k: v for k, v in request.headers.items() if k.lower() not in _OF_ONE_HOP}
        url, options = self.server + request.path, {"allow_redirects": False, "timeout": 20}
        reply = requests.request(
            request.command, url, headers=headers, data=request.body, **options
        )
        own = f"http://{request.headers['Host']}"
        passed = {k.title(): v.replace(self.server, own) for k, v in reply.headers.items()}
        passed.pop("Transfer-Encoding", None)
        return reply.status_code, reply.content, passed

    def reject(self, pattern, answer=REJECTION):
        self.fault = lambda r: re.search(pattern, f"{r.command} {r.path}") and answer


@contextlib.contextmanager
def behind_proxy(storage, folder):
    with storage(folder) as variables:
        server = re.search(r"http://127.0.0.1:\d+", " ".join(variables.values()))[0]
        proxy = Proxy(server)
        with serving(proxy) as url:
            proxy.env = {name: value.replace(server, url) for name, value in variables.items()}
            proxy.env["AWS_REGION"] = "us-east-1"
            with mock.patch.dict(os.environ, proxy.env):
                yield proxy


@pytest.fixture
def proxy(tmp_path):
    with behind_proxy(s3, tmp_path) as proxy:
        requests.post(f"{proxy.server}/moto-api/reset", timeout=9)
        requests.put(f"{proxy.server}/bucket", timeout=9)
        yield proxy


@pytest.mark.parametrize("stage", [PARTS, COMPLETIONS], ids=["part", "completion"])
@pytest.mark.parametrize(
    "storage", [s3, *(pytest.param(s, marks=pytest.mark.long) for s in (gs, az))]
)
def test_a_rejected_upload_is_an_outage_and_keeps_the_earlier_file(tmp_path, storage, stage):
    old, new, scheme = tmp_path / "old", tmp_path / "new", storage.__name__
    old.write_bytes(b"old")
    new.write_bytes(os.urandom(11 * 2**20))
    with behind_proxy(storage, tmp_path) as proxy:
        target = paths.path_of(f"{scheme}://bucket/kept/rows.gz")
        target.upload(old)
        for answer in (REJECTION, DENIAL):
            proxy.reject(stage[scheme], answer)
            # Elsewhere, since Arrow's Azure stream tries to close once more while it holds the GIL.
            error = Process(target.upload, new, env=proxy.env).wait(100).stderr
            assert "errors.Outage: Cannot use" in error, error
            assert proxy.failed and target.read_text("ascii") == "old"
        proxy.fault = None
        target.upload(new)
        target.copy_to(tmp_path / "copy")
        assert (tmp_path / "copy").read_bytes() == new.read_bytes()
        assert list(paths.path_of(f"{scheme}://bucket/kept").files()) == ["rows.gz"]


def test_a_completion_that_stores_too_little_is_seen(tmp_path, proxy):
    def drop_last_part(request):
        if request.command == "POST" and request.body.count(b"<Part>") > 1:
            request.body = request.body.rpartition(b"<Part>")[0] + b"</CompleteMultipartUpload>"

    (tmp_path / "file").write_bytes(bytes(11 * 2**20))
    proxy.fault, target = drop_last_part, paths.path_of("s3://bucket/file")
    with pytest.raises(Outage, match="10,485,760 of its 11,534,336 bytes"):
        target.upload(tmp_path / "file")
    assert not target.is_file()


def test_a_failed_download_leaves_no_file(tmp_path, proxy):
    (tmp_path / "file").write_bytes(b"content")
    (source := paths.path_of("s3://bucket/file")).upload(tmp_path / "file")
    proxy.reject("GET /bucket/file")
    with pytest.raises(Outage):
        source.copy_to(tmp_path / "copies/file")
    assert not any((tmp_path / "copies").iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("stage", ["PUT .*{}.*partNumber=", "POST .*{}.*uploadId="])
def test_an_export_and_answers_resume_after_a_rejected_upload(tmp_path, model_dir, proxy, stage):
    run = functools.partial(detllm, env=proxy.env)
    export = ("export", model_dir, "--to", "s3://bucket/export")
    proxy.reject(stage.format("model.safetensors"))
    assert "Finished" not in run(*export).refused("model.safetensors").stderr
    (mine := paths.path_of("s3://bucket/export/mine.json")).upload(model_dir / "config.json")
    words = ("tokenizer", "merge", model_dir, model_dir, "--out", "s3://bucket/export")
    run(*words).refused("holds an export that is not whole")

    rows = tiny.write_jsonl(tmp_path / "rows.jsonl", tiny.rows(4))
    infer = ("infer", "--model", model_dir, "--input", rows, "--max-new-tokens", 2)
    infer += ("--output", "s3://bucket/day/out.jsonl")
    proxy.reject(stage.format(r"out\.jsonl\?"))
    run(*infer).refused("Cannot use s3://bucket/day/out.jsonl")

    proxy.fault = None
    run(*export).ok()
    with paths.path_of("s3://bucket/export").reading() as copy:
        tiny.assert_same_weights(copy, model_dir)
    assert mine.is_file() and "4 of 4 rows are done" in run(*infer).ok().stderr
    assert paths.path_of("s3://bucket/day/out.jsonl").read_text("utf-8").count("\n") == 4


def test_a_writer_that_another_machine_overtook_does_not_finish(proxy):
    target = paths.path_of("s3://bucket/out")

    def overtake(_):
        target.mark_unfinished(writer="another")

    with pytest.raises(UserError, match="Another job has begun"):
        write_result(target, "an export", lambda folder: (folder / "a").touch(), [overtake])
    assert (target / paths.UNFINISHED).is_file()


def upload_and_print_growth(small, large):
    paths.path_of("s3://bucket/small").upload(small)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    paths.path_of("s3://bucket/large").upload(large)
    print(json.dumps((resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024))


@pytest.mark.slow
def test_an_upload_to_a_slow_server_takes_bounded_memory(tmp_path):
    sizes = {}

    def slow_server(request):
        key = request.path.partition("?")[0]
        if request.command == "PUT":
            time.sleep(0.2)
            sizes[key] = sizes.get(key, 0) + int(
                request.headers.get("x-amz-decoded-content-length", len(request.body))
            )
            return 200, b"", {"ETag": '"1"'}
        if request.command == "HEAD":
            return (200, b"", {"Content-Length": sizes[key]}) if key in sizes else (404, b"")
        if "uploadId=" in request.path:
            return 200, b"<CompleteMultipartUploadResult></CompleteMultipartUploadResult>"
        return 200, b"<Result><UploadId>1</UploadId></Result>"

    for name, size in (("small", 1), ("large", 400 * 2**20)):
        with (tmp_path / name).open("wb") as stream:
            stream.truncate(size)
    with serving(slow_server) as url:
        env = {"AWS_ENDPOINT_URL": url, "AWS_REGION": "us-east-1", "AWS_ACCESS_KEY_ID": "a"}
        env |= {"AWS_SECRET_ACCESS_KEY": "b", "AWS_EC2_METADATA_DISABLED": "true"}
        job = Process(upload_and_print_growth, tmp_path / "small", tmp_path / "large", env=env)
        megabytes = json.loads(job.wait().ok().stdout)
    print(f"The upload took {megabytes:.0f} MiB more.")
    assert sizes["/bucket/large"] == 400 * 2**20 and megabytes < 150

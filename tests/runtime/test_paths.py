"""A disk and a bucket give the same answers through `StoredPath`."""

import os
import pickle
import time
from unittest import mock

import pytest
import xxhash

from determined_llm.storage.interface import copy_all
from determined_llm.storage.paths import path_of
from determined_llm.utils.errors import UserError
from tests.data.test_shards import s3

CONTENTS = {"a.txt": b"one", "deep/b.jsonl.gz": b"second", "z": b""}


@pytest.fixture(scope="module")
def bucket(tmp_path_factory):
    with s3(tmp_path_factory.mktemp("s3")) as variables, mock.patch.dict(os.environ, variables):
        os.environ["AWS_REGION"] = "us-east-1"
        yield "s3://bucket"


@pytest.fixture(params=["disk", "bucket"])
def folder(request, tmp_path):
    top = request.getfixturevalue("bucket") if request.param == "bucket" else tmp_path
    return path_of(f"{top}/{tmp_path.name}")


def fill(folder, contents):
    for name, content in contents.items():
        with (folder / name).writing() as file:
            file.write_bytes(content)


def read_all(folder):
    found = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in found}


def test_what_is_written_is_listed_read_and_removed(folder, tmp_path):
    assert not folder.exists() and not folder.files()
    fill(folder, CONTENTS)
    assert folder.exists() and folder.is_dir() and not folder.lacks_bucket()
    sizes = [(name, path.size()) for name, path in folder.files().items()]
    assert sizes == [("a.txt", 3), ("deep/b.jsonl.gz", 6), ("z", 0)]
    assert list(folder.files(recursive=False)) == ["a.txt", "z"]

    file = folder / "deep/b.jsonl.gz"
    assert (file.name, file.stem, file.suffix) == ("b.jsonl.gz", "b.jsonl", ".gz")
    assert path_of(str(file)) == pickle.loads(pickle.dumps(file)) == file
    assert abs(file.modified_at() - time.time()) < 60
    assert file.is_intact(xxhash.xxh3_128_hexdigest(b"second"))
    with file.open("rb") as stream:
        stream.seek(3)
        assert stream.read() == b"ond"
    with folder.reading() as copy:
        assert read_all(copy) == CONTENTS
    copy_all(folder.files(), tmp_path / "copy")
    assert read_all(tmp_path / "copy") == CONTENTS

    folder.remove_folder()
    assert not folder.exists() and not file.is_intact(xxhash.xxh3_128_hexdigest(b"second"))


def test_a_failed_write_changes_nothing_and_a_whole_one_changes_the_version(folder, tmp_path):
    fill(folder, {"rows": b"old"})
    file = folder / "rows"
    version = file.version()
    with pytest.raises(KeyError), file.writing() as partial:
        partial.write_text("half")
        raise KeyError
    assert list(folder.files()) == ["rows"]
    assert file.read_text("ascii") == "old" and file.version() == version

    (tmp_path / "new").write_text("newer")
    file.upload(tmp_path / "new")
    assert file.read_text("ascii") == "newer" and file.version() != version


def test_readers_get_a_work_folder_only_once_it_is_published(folder):
    def read():
        folder.refuse_unfinished()
        return list(folder.files())

    work = folder.work_folder("shards")
    work.mark_unfinished(kind="prepared data")
    fill(work, CONTENTS)
    if folder.on_disk:
        assert read() == []
    else:
        with pytest.raises(UserError, match="is not whole yet"):
            read()
    work.publish_as(folder)
    assert read() == list(CONTENTS)


def test_an_output_has_one_writer(folder):
    with (
        folder.writing_alone(),
        mock.patch("determined_llm.storage.locks._SECONDS_TO_WAIT", 0),
        pytest.raises(UserError, match=f"Another job is writing {folder}"),
        path_of(str(folder)).writing_alone(),
    ):
        pass
    with folder.writing_alone():
        assert not folder.exists()


@pytest.mark.parametrize("top", ["data", "/data", "s3://bucket/data"])
def test_a_pattern_is_split_at_its_first_wildcard(top):
    assert path_of(f"{top}/2026-*/a.csv").split_at_pattern() == (path_of(top), "2026-*/a.csv")
    assert path_of(top).split_at_pattern() == (path_of(top), "")

"""An experiment's upload, as a pipeline's driver gets it back from the master."""

import io
import os
import tarfile

import pytest

from determined_llm.runtime.master import _unpack
from determined_llm.utils.errors import UserError


def test_files_folders_and_executable_bits_come_back(tmp_path):
    (tmp_path / "sent/empty").mkdir(parents=True)
    (tmp_path / "sent/data").mkdir()
    (tmp_path / "sent/data/แถว.jsonl").write_text("{}")
    (tmp_path / "sent/run.sh").touch(0o700)
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as archive:
        archive.add(tmp_path / "sent", ".")

    _unpack(packed.getvalue(), tmp_path / "got")
    assert (tmp_path / "got/empty").is_dir()
    assert (tmp_path / "got/data/แถว.jsonl").read_text() == "{}"
    assert os.access(tmp_path / "got/run.sh", os.X_OK)
    assert not os.access(tmp_path / "got/data/แถว.jsonl", os.X_OK)


@pytest.mark.parametrize(
    ("name", "kind"), [("../outside", tarfile.REGTYPE), ("link", tarfile.SYMTYPE)]
)
def test_nothing_lands_outside_the_folder(tmp_path, name, kind):
    member = tarfile.TarInfo(name)
    member.type = kind
    member.linkname = ".."
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as archive:
        archive.addfile(member)

    with pytest.raises(UserError, match="no plain file or folder within it"):
        _unpack(packed.getvalue(), tmp_path / "got")
    assert not list(tmp_path.iterdir())

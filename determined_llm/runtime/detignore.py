"""Keeps credentials and results out of what `det` uploads.

Determined reads one `.detignore`, at the top of the uploaded folder, and nothing else. A result can
have any name, so the command that writes one adds it to that file.
"""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

from determined_llm.records.places import RUN_ENTRIES, is_run_folder

IGNORE_FILE = ".detignore"
CREDENTIALS = (
    ".env", ".env.*", "*.env", ".envrc", ".netrc", "_netrc", ".git-credentials", ".pgpass",
    ".pypirc", ".npmrc", ".boto", ".s3cfg", ".htpasswd", ".*_history",
    ".ssh/", ".aws/", ".azure/", ".gnupg/", ".kube/", ".docker/", ".config/", ".huggingface/",
    ".kaggle/", ".secrets", ".git/", "**/.dvc/config.local",
    "id_rsa*", "id_dsa*", "id_ecdsa*", "id_ed25519*",
    "*.pem", "*.key", "*.p8", "*.p12", "*.pfx", "*.ppk", "*.jks", "*.keystore", "*.keytab",
    "token", ".token", "*.token", "*[_-]token", "token.txt", "*[_-]token.txt", "token.json",
    "stored_tokens", "*api[_-]key", "*api[_-]key.txt", "*[_-]key.json", "auth.json", "kaggle.json",
    "credentials", "*credentials.json", "*credentials.csv", "*accessKeys.csv",
    "client_secret*.json", "*service*account*.json", "kubeconfig", "rclone.conf",
    "secrets.json", "secrets.toml", "secrets.yaml", "secrets.yml",
)  # fmt: skip
"""These patterns match files that often hold secrets. The shipped `.detignore` has them too."""


def uploaded_files(root: Path) -> Iterator[Path]:
    """Yield the files that `det` would upload from the folder `root`, relative to it.

    Determined's own walk would read each file into memory.
    """
    from determined_llm.runtime import upstream

    is_ignored = upstream.ignore_rules(root).match_file
    for parent, folders, names in os.walk(root):
        here = Path(parent).relative_to(root)
        for name in list(folders):
            if is_ignored(str(here / name)) or is_ignored(f"{here / name}/"):
                folders.remove(name)  # So that the walk does not enter it.
        for name in sorted(names):
            path = here / name
            if name != IGNORE_FILE and not is_ignored(str(path)) and (root / path).is_file():
                yield path


def pattern_for(path: Path) -> str:
    """Return the line of a `.detignore` that matches this relative path, as in `/runs/a`."""
    escaped = re.sub(r"[\\*?\[\]]", r"\\\g<0>", path.as_posix())
    on_one_line = re.sub(r"[^\S ]", "?", escaped)
    return "/" + re.sub(r" $", "[ ]", on_one_line)  # A space at a line's end is dropped.


def wanted_lines(root: Path) -> set[str]:
    """Return the patterns that `root`'s `.detignore` marks with `!`, to upload them after all."""
    return {line[1:].rstrip("/") for line in _read_lines(root) if line.startswith("!")}


def leave_out(result: Path) -> None:
    """Add a result's path to the `.detignore` of each folder above it that has such a file."""
    place = result.resolve()
    for root in place.parents:
        # Where another user owns the file, `detllm check` still tells of the result.
        with contextlib.suppress(PermissionError):
            if (root / IGNORE_FILE).is_file():
                _add(root, place.relative_to(root))


def leave_out_run(folder: Path) -> None:
    """Keep a run folder out of uploads, as `leave_out` does for a result.

    Of a folder that holds the user's files too, only the names that a run writes are left out.
    """
    if folder.is_file():
        return
    is_shared = folder.is_dir() and any(folder.iterdir()) and not is_run_folder(folder)
    if is_shared or (folder / IGNORE_FILE).is_file():
        for name in RUN_ENTRIES:
            if is_run_folder(folder) or not (folder / name).exists():
                leave_out(folder / name)
    elif not _is_named_in_parts(folder):
        leave_out(folder)


def _is_named_in_parts(folder: Path) -> bool:
    """Return whether some `.detignore` names this run's files one by one."""
    place = folder.resolve() / "run.json"
    return any(pattern_for(place.relative_to(root)) in _read_lines(root) for root in place.parents)


def _read_lines(root: Path) -> list[str]:
    file = root / IGNORE_FILE
    return file.read_text("utf-8", "surrogateescape").splitlines() if file.is_file() else []


def _add(root: Path, path: Path) -> None:
    from determined_llm.runtime import upstream

    is_ignored = upstream.ignore_rules(root).match_file
    if is_ignored(str(path)) or pattern_for(path) in wanted_lines(root):
        return
    # Appended, so that two jobs cannot undo each other's line.
    with (root / IGNORE_FILE).open("ab+") as stream:
        stream.seek(0)
        separator = "" if stream.read().endswith(b"\n") else "\n"
        stream.write(f"{separator}{pattern_for(path)}\n".encode(errors="surrogateescape"))

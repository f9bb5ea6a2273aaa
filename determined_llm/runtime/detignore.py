"""Keeps credentials and results out of what `det` uploads.

`det experiment create` uploads a project folder to the cluster, except for the paths that match
`.detignore`, a file in gitignore syntax. Determined reads only one `.detignore`, at the top of the
uploaded folder, and nothing else. A result can have any name, so the command that writes one adds
the result's path to that file.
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

    Determined's own directory walk is not used, because it would read each file into memory.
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
    # Bracket a trailing space, which the parser would otherwise drop.
    return "/" + re.sub(r" $", "[ ]", on_one_line)


def wanted_lines(root: Path) -> set[str]:
    """Return the patterns that `root`'s `.detignore` marks with `!`, to upload them after all."""
    return {line[1:].rstrip("/") for line in _read_lines(root) if line.startswith("!")}


def leave_out(result: Path) -> None:
    """Add a result's path to the `.detignore` of each folder above it that has such a file."""
    place = result.resolve()
    for root in place.parents:
        # Skip a `.detignore` that another user owns. `detllm check` still reports the result.
        with contextlib.suppress(PermissionError):
            if (root / IGNORE_FILE).is_file():
                _add(root, place.relative_to(root))


def leave_out_run(folder: Path) -> None:
    """Keep a run folder out of uploads, as `leave_out` does for a result.

    If the folder also holds the user's files, or has a `.detignore` of its own, only the entries
    that a run writes (`RUN_ENTRIES`) are ignored, and not the whole folder.
    """
    if folder.is_file():
        return
    is_shared = folder.is_dir() and any(folder.iterdir()) and not is_run_folder(folder)
    if is_shared or (folder / IGNORE_FILE).is_file():
        for name in RUN_ENTRIES:
            if is_run_folder(folder) or not (folder / name).exists():
                leave_out(folder / name)
    elif not _is_ignored_file_by_file(folder):
        leave_out(folder)


def _is_ignored_file_by_file(folder: Path) -> bool:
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
    # Append instead of rewriting, so that two jobs cannot overwrite each other's line.
    with (root / IGNORE_FILE).open("ab+") as stream:
        stream.seek(0)
        separator = "" if stream.read().endswith(b"\n") else "\n"
        stream.write(f"{separator}{pattern_for(path)}\n".encode(errors="surrogateescape"))

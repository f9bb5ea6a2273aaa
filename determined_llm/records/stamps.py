"""Pages and experiment files that we write end with a stamp: their kind, and their checksum.

So a command can tell its own earlier file from another kind of result, and from a user's file.
"""

import re
from pathlib import Path
from typing import Literal

import xxhash

from determined_llm.utils.errors import UserError

FileKind = Literal["report", "scores page", "comparison", "best trial"]

_STAMP = re.compile(rb"\n(?:<!--|#) detllm ([a-z ]+) ([0-9a-f]{16})(?: -->)?\n\Z")
_MOST_BYTES = 2**26
# Pages of commit 0eef39b have no stamp. Their template, whose title is in braces, is no page.
_UNSTAMPED_PAGE = re.compile(
    rb"<!doctype html>\n.{0,500}?<title>(?!\{\{)([^<]*)</title>\n<style>\n"
    rb"body \{ font: 15px/1\.5 system-ui, sans-serif; color: #1c2430;.*</html>\s*",
    re.DOTALL,
)


def stamped(text: str, kind: FileKind) -> str:
    stamp = f"detllm {kind} {xxhash.xxh3_64_hexdigest(text.encode(errors='backslashreplace'))}"
    return f"{text}\n# {stamp}\n" if kind == "best trial" else f"{text}\n<!-- {stamp} -->\n"


def kind_of_file(path: Path) -> str | None:
    """Return None for a file that we did not write, or that was edited since."""
    if not path.is_file() or path.stat().st_size > _MOST_BYTES:
        return None
    content = path.read_bytes()
    if stamp := _STAMP.search(content):
        is_unchanged = xxhash.xxh3_64_hexdigest(content[: stamp.start()]) == stamp[2].decode()
        return stamp[1].decode() if is_unchanged else None
    if page := _UNSTAMPED_PAGE.fullmatch(content):
        if page[1] == b"Runs side by side":
            return "comparison"
        return "scores page" if page[1].startswith(b"Scores of ") else "report"
    return None


def refuse_other_file(path: Path, *kinds: FileKind) -> None:
    """A new file may replace only an unedited one of these kinds."""
    if path.exists() and kind_of_file(path) not in kinds:
        raise UserError(
            f"{path} exists, and would be lost: it is no earlier {kinds[0]}, or it was edited. "
            "Move it away, or name another place."
        )

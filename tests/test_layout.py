"""Holds the code to docs/architecture.md, and the docs to the files that they name."""

import ast
import re

from tests.support import tiny

PACKAGE = tiny.ROOT / "determined_llm"


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_point_down_the_table():
    rows = re.findall(r"^\| (`.*?) \|", (tiny.ROOT / "docs/architecture.md").read_text(), re.M)
    depth = {name: n for n, row in enumerate(rows) for name in re.findall(r"`(\w+)", row)}
    wrong = []
    for path in PACKAGE.rglob("[!_]*.py"):
        part = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for name in imports(path):
            package, target, *_ = [*name.split("."), ""]
            upward = package == "determined_llm" and depth.get(target, len(rows)) < depth[part]
            if upward or (package == "determined" and part != "runtime"):
                wrong.append(f"{path.name} imports {name}")
    assert wrong == []


def test_links_in_the_docs_lead_somewhere():
    broken = [
        f"{page.name}: {target}"
        for page in [tiny.ROOT / "README.md", *tiny.ROOT.glob("docs/*.md")]
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
        if not (page.parent / target).exists()
    ]
    assert broken == []

"""Holds the code to docs/architecture.md, and the docs to the files that they name."""

import ast
import collections
import graphlib
import re
import typing

from determined_llm.config.engines import ENGINES
from determined_llm.config.tasks import TASKS, Rows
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
    for path in PACKAGE.rglob("*.py"):
        part = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for name in imports(path) if not part.startswith("_") else ():
            package, target, *_ = [*name.split("."), ""]
            upward = package == "determined_llm" and depth.get(target, len(rows)) < depth[part]
            if upward or (package == "determined" and part != "runtime"):
                wrong.append(f"{path.name} imports {name}")
    assert wrong == []


def modules():
    for path in PACKAGE.rglob("*.py"):
        name = ".".join(path.relative_to(tiny.ROOT).with_suffix("").parts)
        yield name.removesuffix(".__init__"), path


def test_there_is_no_import_circle():
    """Imports inside functions and under TYPE_CHECKING count too."""
    paths = dict(modules())
    graph = collections.defaultdict(set)
    for name, path in paths.items():
        for imported in imports(path):
            module = imported if imported in paths else imported.rpartition(".")[0]
            if module in paths:
                graph[name].add(module)
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) > 100


def test_no_task_imports_another():
    found = [
        f"{path.name} imports {name}"
        for path in PACKAGE.glob("tasks/*.py")
        for name in imports(path)
        if name.startswith("determined_llm.tasks")
    ]
    assert found == []


def test_no_two_types_share_a_name():
    homes = collections.defaultdict(list)
    for name, path in modules():
        for node in ast.parse(path.read_text()).body:
            if isinstance(node, ast.ClassDef):
                homes[node.name.lstrip("_")].append(name)
            elif isinstance(node, ast.Assign):
                alias = ast.unparse(node.targets[0]).lstrip("_")
                if re.fullmatch(r"[A-Z][a-z]\w*", alias):
                    homes[alias].append(name)
    assert {name: found for name, found in homes.items() if len(found) > 1} == {}


def test_every_package_and_module_opens_with_its_job():
    bare = [name for name, path in modules() if not ast.get_docstring(ast.parse(path.read_text()))]
    assert bare == ["determined_llm.__main__"]


def nodes_outside(*homes):
    for path in PACKAGE.rglob("*.py"):
        if path.relative_to(PACKAGE).parts[0] not in homes:
            yield from ((path.name, node) for node in ast.walk(ast.parse(path.read_text())))


def test_only_config_compares_task_or_engine_names():
    def is_about_names(node):
        texts = {part.value for part in ast.walk(node) if isinstance(part, ast.Constant)}
        subject = re.search(r"task|prepare_for|engine", ast.unparse(node))
        return subject and texts & {*TASKS, *ENGINES}

    tests = (ast.Compare, ast.Match)
    found = [
        (f, n) for f, n in nodes_outside("config") if isinstance(n, tests) and is_about_names(n)
    ]
    assert [f"{file}: {ast.unparse(node)}" for file, node in found] == []


def test_only_config_compares_kinds_of_rows():
    kinds = set(typing.get_args(Rows))
    found = [
        f"{file}: {ast.unparse(node)}"
        for file, node in nodes_outside("config")
        if isinstance(node, ast.Compare | ast.Match)
        and re.search(r"\brows\b(?!\()", ast.unparse(node))
        and kinds & {part.value for part in ast.walk(node) if isinstance(part, ast.Constant)}
    ]
    assert found == []


def test_only_a_methods_own_files_read_its_settings():
    own_files = {
        "dpo": {"dpo.py", "reference_free.py"},
        "distill": {"distill.py", "on_policy_distill.py"},
    }
    methods = [name for name, spec in TASKS.items() if spec.method and name in spec.optional]
    found = [
        f"{file}, line {node.lineno}"
        for file, node in nodes_outside("config")
        if isinstance(node, ast.Attribute)
        and node.attr in methods
        and ast.unparse(node.value).endswith("job")
        and file not in own_files.get(node.attr, {f"{node.attr}.py"})
    ]
    assert len(methods) == 5 and found == []


def test_only_config_and_the_plan_read_the_jobs_training_section():
    found = [
        f"{file}, line {node.lineno}"
        for file, node in nodes_outside("config", "plan.py")
        if isinstance(node, ast.Attribute)
        and re.search(r"(job|plain)\.training$", ast.unparse(node))
    ]
    assert found == []


def test_training_and_forward_never_mention_deepspeed():
    paths = [*PACKAGE.glob("training/**/*.py"), *PACKAGE.glob("forward/*.py")]
    mention = re.compile(r"(?i:deepspeed)|ZeRO|\bds_")
    assert (
        len(paths) > 10 and [path.name for path in paths if mention.search(path.read_text())] == []
    )


def test_no_seams_signature_contains_any():
    seams = ("plan.py", "forward/__init__.py", "training/methods/__init__.py", "parallel/ddp.py")
    signatures = [
        f"{node.name}({ast.unparse(node.args)}) -> {ast.unparse(node.returns)}"
        for name in (*seams, "inference/requests.py")
        for node in ast.walk(ast.parse((PACKAGE / name).read_text()))
        if isinstance(node, ast.FunctionDef)
    ]
    assert len(signatures) > 20 and [each for each in signatures if "Any" in each] == []


def test_links_in_the_docs_lead_somewhere():
    broken = [
        f"{page.name}: {target}"
        for page in [tiny.ROOT / "README.md", *tiny.ROOT.glob("docs/*.md")]
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
        if not (page.parent / target).exists()
    ]
    assert broken == []

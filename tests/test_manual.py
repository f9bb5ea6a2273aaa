"""Holds the schema and the docs to the code, and installs the package as users do."""

import csv
import json
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

import jsonschema
import pydantic
import pytest

from determined_llm import memory, plan
from determined_llm.config import schema
from determined_llm.config.schema import combinations
from determined_llm.inference.engines import server
from determined_llm.inference.engines.local import scheduler
from determined_llm.utils import libraries
from determined_llm.utils.trees import read_yaml
from tests.support import tiny
from tests.support.processes import Process, detllm
from tests.support.walks import follow


def test_generated_files_are_current():
    assert (tiny.ROOT / "docs/reference.md").read_text() == schema.reference(), "run `make docs`"
    if f"pydantic=={pydantic.VERSION}" not in (tiny.ROOT / "constraints.txt").read_text():
        pytest.skip("other versions of pydantic write the schema differently")
    assert (tiny.ROOT / schema.SCHEMA_FILE).read_text() == schema.json_schema(), "run `make docs`"


def test_the_schema_takes_every_recipe_and_refuses_mistakes():
    validator = jsonschema.Draft202012Validator(json.loads(schema.json_schema()))
    for path in tiny.RECIPES:
        validator.validate(read_yaml(path))
    config = read_yaml(tiny.ROOT / "const.yaml")
    stages = [{"name": "b", "config": "b.yaml", "after": "a"}]
    one_name = {"agent": {"tools": "t.py:add"}, "stages": stages}
    validator.validate(config | {"hyperparameters": config["hyperparameters"] | one_name})
    for mistake in (
        {"task": "stf"},
        {"training": {"lr": 1}},
        {"model": {"quantization": 4}},
        {"lora": {"r": "a"}},
    ):
        assert not validator.is_valid(
            config | {"hyperparameters": config["hyperparameters"] | mistake}
        )


def test_documented_defaults(run, tmp_path):
    reference = schema.reference()
    cpu, gpu = plan._MICRO_BATCH_TOKENS_ON_CPU, memory._MICRO_BATCH_TOKENS[0]
    assert f"{cpu:,} on a CPU, and on a GPU what fits, up to {gpu:,}" in reference
    rows = (scheduler._ON_CPU.rows, scheduler._ELSEWHERE.rows, server._CONCURRENCY)
    assert "{} on a CPU, {} on a GPU, {} for a server".format(*rows) in reference
    run("run").ok()
    in_force = read_yaml(tmp_path / "run/job.yaml")["hyperparameters"]["training"]
    listed = re.findall(r"^\| `(\w+)` \| `(\w+)`", (tiny.ROOT / "docs/jobs.md").read_text(), re.M)
    assert len(listed) >= 5
    assert listed == [(name, json.dumps(in_force[name]).strip('"')) for name, _ in listed]


def without(module):
    sys.modules[module] = None


def test_a_missing_extra_names_its_install_command(run):
    assert set(libraries.EXTRAS.values()) <= set(
        re.findall(r"^(\w+) = \[", (tiny.ROOT / "pyproject.toml").read_text(), re.M)
    )
    run("a", "lora=true", "model.quantization=nf4", fault=(without, "bitsandbytes")).refused(
        "`pip install 'bitsandbytes<1,>=0.50'`"
    )


def print_combinations():
    print(combinations(), end="")


@pytest.mark.slow
def test_the_table_of_combinations_is_current():
    page = Process(print_combinations).wait().ok().stdout  # It imports DeepSpeed.
    assert page.endswith((tiny.ROOT / "docs/combinations.md").read_text()), "run `make docs`"


def test_the_site_builds_with_no_broken_link(tmp_path):
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path]
    built = subprocess.run(command, cwd=tiny.ROOT, capture_output=True, text=True)
    assert built.returncode == 0, built.stderr
    assert "GRPO" in (tmp_path / "search/search_index.json").read_text()


def test_the_readmes_commands(tmp_path, model_dir):
    rows = [f"{n} my {word},{word}\n" for n in range(3) for word in tiny.WORDS]
    (tmp_path / "tickets.csv").write_text("text,category\n" + "".join(rows))
    (tmp_path / "test.csv").write_text("text,category\nlate order,order\nmy box,box\n")
    text = (tiny.ROOT / "README.md").read_text().partition("## Your own data")[2]
    said = follow(text, tmp_path, model_dir)
    assert not re.search("warning|GPU|mount", said)
    answers = csv.DictReader((tmp_path / "tickets/answers.csv").read_text("utf-8-sig").splitlines())
    assert [row["completion"] in tiny.WORDS for row in answers] == [True, True]
    scored = ("evaluate", "--model", "runs/tickets", "--data", "../tickets.csv")
    assert "rows also stand in the data" in detllm(*scored, cwd=tmp_path / "tickets").ok().stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "phrase"), [("classifier", "Commonest confusions"), ("reward", "difference")]
)
def test_a_tutorials_commands(tmp_path, model_dir, name, phrase):
    text = (tiny.ROOT / f"docs/tutorial-{name}.md").read_text()
    assert phrase in follow(text, tmp_path, model_dir)


def test_columns_of_other_names_are_mapped_on_the_command_line(tmp_path, model_dir):
    (tmp_path / "mail.csv").write_text("Sub ject,a=b\nlate order,my order\nmy lamp,late\n")
    rows = ("--model", model_dir, "--max-new-tokens", 2)
    columns = ("--column", "prompt=Sub ject", "--column", "completion=a=b")
    infer = ("infer", *rows, "--input", "mail.csv", "--output", "out.jsonl")
    detllm(*infer, cwd=tmp_path).refused("`--column ROLE=COLUMN`")
    detllm(*infer, "--column", "Subject", cwd=tmp_path).refused("expected ROLE=NAME")
    detllm(*infer, *columns, cwd=tmp_path).ok()
    assert (tmp_path / "out.jsonl").read_text().count('"completion_tokens"') == 2
    scored = ("evaluate", *rows, "--data", "mail.csv", "--metric", "token_f1", "--json")
    assert json.loads(detllm(*scored, *columns, cwd=tmp_path).ok().stdout)["rows"] == 2
    bare = detllm("init", "bare", "--recipe", "classifier", "--data", "mail.csv", cwd=tmp_path).ok()
    assert "`Sub ject`" in bare.stderr and "--column" in bare.stdout
    assert "detllm run" not in bare.stdout
    detllm("init", "work", *rows[:2], "--data", "mail.csv", *columns, cwd=tmp_path).ok()
    shown = detllm("data", "const.yaml", cwd=tmp_path / "work").ok().stdout
    assert "2 rows read as prompt and completion" in shown


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_outside_the_checkout(tmp_path, model_dir, source):
    def call(*command, cwd=tmp_path):
        result = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr[-3000:]
        return result.stdout

    uv, package = Path(sys.executable).with_name("uv"), f"git+file://{tiny.ROOT}"
    if source == "wheel":
        call(uv, "build", "--wheel", "--out-dir", tmp_path, tiny.ROOT)
        (package,) = tmp_path.glob("*.whl")
    call(uv, "venv", "--python", sys.executable, "env")
    call(uv, "pip", "install", "--python", "env/bin/python", "--no-deps", package)
    # The dependencies come from this environment, but its link to the checkout does not.
    (packages,) = tmp_path.glob("env/lib/*/site-packages")
    (packages / "others.pth").write_text(sysconfig.get_path("purelib"))
    where = call(tmp_path / "env/bin/python", "-c", "import determined_llm as d; print(d.__file__)")
    assert where.startswith(str(packages))

    program = tmp_path / "env/bin/detllm"
    call(
        program,
        "init",
        "work",
        "--model",
        model_dir,
        "--data",
        tiny.write_jsonl(tmp_path / "rows.jsonl", tiny.rows(20)),
    )
    call(program, "run", "const.yaml", cwd=tmp_path / "work")
    assert (tmp_path / "work/runs/work/model/adapter_model.safetensors").is_file()

"""A leading `~` is the home folder, in a job's files and on the command line."""

from pathlib import Path
from typing import Annotated

import pytest
import typer

from determined_llm.cli import options
from determined_llm.config.named_inputs import named_inputs
from determined_llm.config.validation import examine_keys


@pytest.fixture(autouse=True)
def home(monkeypatch):
    monkeypatch.setenv("HOME", "/home/ada")


def test_every_file_of_a_job_is_expanded_and_no_other_text():
    given = {
        "task": "grpo",
        "model": {"name": "m", "own_class": "~/m.py:M", "modules": {"*.mlp": "~/m.py:N"}},
        "data": {"train": "rows.jsonl", "chat_template": "~/t.jinja", "system": "~/t.jinja"},
        "training": {"deepspeed": "~/ds.json"},
        "rewards": {"a.b": {"function": "~/r.py:f"}, "c": {"json_schema": "~/s.json"}},
        "agent": {"tools": "~/t.py:f", "environment": "~/e.py:E"},
        "generation": {"choices": "~/c.txt", "json_schema": "~/s.json"},
        "evaluation": {"metrics": ["~/me.py:f", "~/module"], "lm_eval": ["~/task.yaml"]},
        "stages": [{"name": "first", "config": "~/first.yaml"}],
    }
    job, _ = examine_keys(given, {})
    files = [named.name for named in named_inputs(job) if named.kind == "file"]
    assert [Path(file).parent for file in files] == [Path("/home/ada")] * 12
    assert job.evaluation.metrics == ["/home/ada/me.py:f", "/home/ada/module"]
    assert job.stages[0].config == "/home/ada/first.yaml"
    assert job.data.system == "~/t.jinja"

    job, _ = examine_keys({"task": "infer", "generation": {"choices": ["~", "~/"]}}, {})
    assert job.generation.choices == ["~", "~/"]


def test_the_paths_of_a_command_are_expanded_and_no_other_text():
    app = typer.Typer()

    @options.command(app, None, "try")
    def echo(
        runs: Annotated[list[Path], options.argument("RUN...", "")],
        out: Annotated[Path | None, options.option("DIR", "")] = None,
        system: Annotated[str | None, options.option("TEXT", "")] = None,
    ):
        return runs, out, system

    given = ["~/a", "~nobody-at-all/b", "--out=~/run", "--system=~/x"]
    runs, out, system = app(given, standalone_mode=False)
    assert runs == [Path("/home/ada/a"), Path("~nobody-at-all/b")]
    assert (out, system) == (Path("/home/ada/run"), "~/x")

import typing

import pytest
import typer
from typer.testing import CliRunner

from determined_llm.cli import app
from tests.support import tiny
from tests.support.processes import detllm

COMMANDS = [[name] for name in typer.main.get_command(app).commands if name != "tokenizer"]


@pytest.mark.parametrize(
    "words", [*COMMANDS, ["tokenizer", "train"], ["tokenizer", "merge"]], ids=" ".join
)
def test_each_command_has_an_example_and_no_python_types(words):
    shown = CliRunner().invoke(app, [*words, "-h"]).output
    assert f"Example: detllm {' '.join(words)} " in shown
    assert "<" not in shown.partition("Options")[2]


def test_no_option_leaves_its_name_to_a_metavar_that_spells_it():
    """typer 0.27 would turn `--model MODEL` into `--MODEL`."""
    options = [
        (name, hint.__metadata__[0])
        for group in app.registered_groups
        for command in group.typer_instance.registered_commands
        for name, hint in typing.get_type_hints(command.callback, include_extras=True).items()
        if hasattr(hint, "__metadata__")
    ]
    spelled = [
        option
        for name, option in options
        if isinstance(option, typer.models.OptionInfo) and option.metavar == name.upper()
    ]
    # Within `Annotated`, typer keeps an option's first name as its `default`.
    assert spelled and all(str(option.default).startswith("--") for option in spelled)


def test_the_commands_are_grouped_by_job():
    shown = CliRunner().invoke(app, ["-h"]).output
    assert shown.index("Train ─") < shown.index("Use a model") < shown.index("Look at results")
    assert "<" not in shown and "Commands" not in shown


@pytest.mark.parametrize(
    "flags",
    [
        ("--temperature", "-1"),
        ("--column", "question=a"),
        ("--choices", "absent.txt"),
        ("--input", "absent.csv"),
    ],
    ids=lambda flags: flags[0],
)
def test_a_mistake_is_told_under_its_flag(tmp_path, model_dir, flags):
    rows = tiny.write_jsonl(tmp_path / "rows.jsonl", tiny.rows(1))
    job = ("infer", "--model", model_dir, "--input", rows, "--output", "out.jsonl")
    assert "hyperparameters" not in detllm(*job, *flags).refused(f"error: {flags[0]}:").stderr


@pytest.mark.parametrize(
    ("tool", "text"),
    [
        ("Axolotl", "base_model: a/b\nadapter: lora"),
        ("LLaMA-Factory", "model_name_or_path: a/b\nstage: sft"),
        ("TRL", "model_name_or_path: a/b\ndataset_name: c/d"),
    ],
)
def test_another_tools_file_is_recognised(tmp_path, tool, text):
    (tmp_path / "job.yaml").write_text(text)
    detllm("check", tmp_path / "job.yaml").refused(f"a config of {tool},", "docs/migrating.md")

"""docs/methods.md has a valid example of every method, and explains every loss and metric."""

import json
import re
import typing
from pathlib import Path

import pytest

from determined_llm.config.experiment import load_experiment
from determined_llm.config.methods import Distill, Dpo, Grpo, Kto
from determined_llm.config.tasks import TASKS
from determined_llm.local.run import checked_job
from tests.support import tiny
from tests.training.test_curves import STORED, VARIANTS

SECTIONS = (tiny.ROOT / "docs/methods.md").read_text().split("\n## ")


def section_of(task):
    (section,) = [each for each in SECTIONS if f"  task: {task}\n" in each]
    return section


def explained_in(section):
    """Return the names in the first column of the section's tables."""
    first_cells = re.findall(r"^\| (.*?) \| \S", section, re.MULTILINE)
    return set(re.findall(r"`(.*?)`", " ".join(first_cells)))


def literals_in(annotation):
    if isinstance(annotation, str):
        return {annotation}
    return set().union(*map(literals_in, typing.get_args(annotation)))


@pytest.mark.parametrize("task", [name for name, spec in TASKS.items() if spec.method])
def test_the_example_is_a_valid_job(tmp_path, task):
    examples = re.findall(r"```yaml\n(.*?)```", section_of(task), re.DOTALL)
    assert examples
    for example in examples:
        (tmp_path / "job.yaml").write_text(example)
        assert checked_job(load_experiment(tmp_path / "job.yaml"), 1).task == task
        files = map(Path, re.findall(r"experiments/[\w/.]+", example))
        assert [file for file in files if not (tiny.ROOT / file).is_file()] == []


@pytest.mark.parametrize(
    ("task", "settings", "key"),
    [
        ("dpo", Dpo, "loss_type"),
        ("kto", Kto, "loss_type"),
        ("grpo", Grpo, "loss_type"),
        ("distill", Distill, "direction"),
    ],
)
def test_every_loss_is_explained(task, settings, key):
    losses = literals_in(settings.model_fields[key].annotation)
    assert len(losses) >= 2
    assert losses - explained_in(section_of(task)) == set()


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_reported_metric_is_explained(variant):
    (common,) = [each for each in SECTIONS if each.startswith("Metrics of every method")]
    explained = explained_in(common) | explained_in(section_of(VARIANTS[variant][0]))
    curves = json.loads((STORED / f"{variant}.json").read_text())
    reported = {name.partition(": ")[2].replace("/letters", "/NAME") for name in curves}
    assert [name for name in reported if not explained & {name, name.removeprefix("eval_")}] == []

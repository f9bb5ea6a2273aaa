"""A command's flags beside `--config`."""

import pytest

from determined_llm.cli.flags import FlagJob
from determined_llm.utils.errors import UserError


def flag_job():
    columns = {"image": "front+back"}
    return FlagJob("curate", input="a.csv", column=columns, exclude=["b.csv"], temperature=0.5)


@pytest.mark.parametrize(
    ("override", "flag"),
    [
        ("curate.exclude=[c.csv]", "--exclude"),
        ("curate={duplicates: exact}", "--exclude"),
        ("input.columns={prompt: Body}", "--column"),
        ("input.columns.image=front", "--column"),
        ("hyperparameters.generation.temperature=1", "--temperature"),
    ],
)
def test_config_may_not_undo_a_flag(override, flag):
    with pytest.raises(UserError, match=f"--config replaces what {flag} sets"):
        flag_job().experiment([override])


def test_config_may_add_to_a_flag_or_repeat_it():
    overrides = [
        "input.columns.prompt=Body",
        "curate.exclude=[b.csv, c.csv]",
        "generation={temperature: 0.5, n: 2}",
    ]
    job = flag_job().experiment(overrides).section("hyperparameters")
    assert job["input"]["columns"] == {"image": "front+back", "prompt": "Body"}
    assert job["curate"]["exclude"] == ["b.csv", "c.csv"]

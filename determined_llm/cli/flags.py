"""Builds a job from command-line flags, and makes the job's error messages name those flags.

Example: an invalid `--max-new-tokens` is reported under that name, and not under
`hyperparameters.generation.max_new_tokens`, which the user never wrote.
"""

import contextlib
import copy
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from determined_llm.utils.errors import UserError

if TYPE_CHECKING:
    from determined_llm.config.experiment import Experiment

# The key in the job that each flag sets.
_KEYS = {
    "--model": "model.name",
    "--dtype": "model.dtype",
    "--trust-remote-code": "model.trust_remote_code",
    "--input": "input.path",
    "--data": "input.path",
    "--column": "input.columns",
    "--output": "output",
    "--to": "output",
    "--max-new-tokens": "generation.max_new_tokens",
    "--temperature": "generation.temperature",
    "--stop": "generation.stop",
    "--choices": "generation.choices",
    "--classify": "generation.choices",
    "--json-schema": "generation.json_schema",
    "--system": "generation.system",
    "--prompt-template": "generation.prompt_template",
    "--tool": "agent.tools",
    "--metric": "evaluation.metrics",
    "--no-perplexity": "evaluation.perplexity",
    "--window": "evaluation.window",
    "--stride": "evaluation.stride",
    "--worst": "evaluation.worst",
    "--lm-eval": "evaluation.lm_eval",
    "--against": "evaluation.against",
    "--duplicates": "curate.duplicates",
    "--exclude": "curate.exclude",
    "--filter": "curate.filters",
    "--registry": "export.registry",
    "--dvc": "export.dvc",
    "--hub": "export.hub",
    "--public": "export.public",
    "--gguf": "export.gguf",
    "--llama-cpp": "export.llama_cpp",
}
# These keys hold lists or mappings, so a message may name an item, as in `generation.stop.0`.
_KEYS_WITH_ITEMS = (
    "input.columns",
    "evaluation.metrics",
    "data.train",
    "generation.stop",
    "agent.tools",
    "curate.exclude",
    "curate.filters",
)
_KEY_IN_MESSAGE = re.compile(r"hyperparameters\.([^\s:]*\w)")


class FlagJob:
    """A job built from flags. `values` holds its settings, nested as under `hyperparameters`.

    Each keyword argument is a flag's name, with underscores for hyphens. A value of None, False,
    `[]` or `{}` means that the flag was not given. A `no_...` flag sets its key to False. Two flags
    that set the same key raise `UserError`.

    Example: `FlagJob("infer", model="gpt2", temperature=None).values` is
    `{"task": "infer", "model": {"name": "gpt2"}}`.
    """

    def __init__(self, task: str, **given: object) -> None:
        self.values: dict[str, Any] = {"task": task}
        self._flags: dict[str, str] = {}
        for name, value in given.items():
            if value is None or value is False or value in ([], {}):
                continue
            flag = f"--{name.replace('_', '-')}"
            key = _KEYS[flag]
            if key in self._flags:
                raise UserError(f"{flag} and {self._flags[key]} do not go together. Keep one.")
            self._flags[key] = flag
            section, _, leaf = key.rpartition(".")
            holder = self.values.setdefault(section, {}) if section else self.values
            holder[leaf] = False if flag.startswith("--no-") else value

    def experiment(self, overrides: list[str] | None) -> "Experiment":
        """Wrap a copy of the job as an experiment, with `--config` applied.

        Raise `UserError` if `--config` replaces what a flag has set.
        """
        from determined_llm.config.experiment import experiment_of
        from determined_llm.config.search import as_constants

        from_flags = as_constants(self.values)
        config = {"hyperparameters": copy.deepcopy(from_flags)}
        experiment = experiment_of(config, Path(self.values["task"]), overrides or [])
        for key, flag in self._flags.items():
            given = _value_at(from_flags, key)
            applied = _value_at(experiment.section("hyperparameters"), key)
            if not _holds(applied, given):
                raise UserError(
                    f"--config replaces what {flag} sets, which is `{key}`. Give it in one of the "
                    "two ways."
                )
        return experiment

    def start(self, overrides: list[str] | None) -> None:
        """Refuse a wrong key or a missing file, or else log the first line. Nothing slow runs."""
        from determined_llm.preflight.slips import start_run

        with self.naming_flags():
            start_run(self.experiment(overrides))

    def naming_flags(self) -> contextlib.AbstractContextManager[None]:
        """Return a context manager that rewrites a `UserError` to name flags instead of keys."""
        flags = dict(self._flags)
        # Also map the sections `input` and `model` to their flags, as some messages name only
        # those.
        for section, key in (("input", "input.path"), ("model", "model.name")):
            if key in flags:
                flags[section] = flags[key]
        return naming_flags(flags)


def _value_at(values: object, key: str) -> object:
    """Return the value of a dotted key in nested mappings, or None if they lack it."""
    for name in key.split("."):
        values = values.get(name) if isinstance(values, dict) else None
    return values


def _holds(applied: object, given: object) -> bool:
    """Return whether a setting has a flag's value, with any further items beside it."""
    if isinstance(given, dict) and isinstance(applied, dict):
        return given.items() <= applied.items()
    if isinstance(given, list) and isinstance(applied, list):
        return all(item in applied for item in given)
    return applied == given


@contextlib.contextmanager
def naming_flags(flags: dict[str, str]) -> Iterator[None]:
    """Re-raise a `UserError` from the block, with each `hyperparameters.KEY` replaced by its flag.

    `flags` maps a job's dotted keys to flags. A key that has no flag stays as it is.
    """

    def as_flag(found: re.Match[str]) -> str:
        key = found[1]
        for parent in _KEYS_WITH_ITEMS:
            if key.startswith(f"{parent}."):
                key = parent
        return flags.get(key, found[0])

    try:
        yield
    except UserError as error:
        raise type(error)(_KEY_IN_MESSAGE.sub(as_flag, str(error))) from None

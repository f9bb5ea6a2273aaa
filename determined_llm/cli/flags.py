"""A job that is given by flags, whose mistakes are then told under the flags' names."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

from determined_llm.utils.errors import UserError

_KEYS = {
    "--model": "model.name",
    "--dtype": "model.dtype",
    "--trust-remote-code": "model.trust_remote_code",
    "--input": "input.path",
    "--data": "input.path",
    "--column": "input.columns",
    "--output": "output",
    "--to": "output",
    "--classify": "generation.choices",
    "--metric": "evaluation.metrics",
    "--no-perplexity": "evaluation.perplexity",
} | {
    f"--{key.replace('_', '-')}": f"{section}.{key}"
    for section, keys in {
        "generation": "max_new_tokens temperature stop choices json_schema system",
        "evaluation": "window stride lm_eval against",
        "export": "registry dvc hub public gguf llama_cpp",
    }.items()
    for key in keys.split()
}


class FlagJob:
    def __init__(self, task: str, **given: object) -> None:
        """Each keyword is a flag's name. Those that were left out are None, False or empty."""
        self.values: dict[str, Any] = {"task": task}
        self._flags: dict[str, str] = {}
        for name, value in given.items():
            if value is None or value is False or value in ([], {}):
                continue
            flag = f"--{name.replace('_', '-')}"
            if (key := _KEYS[flag]) in self._flags:
                raise UserError(f"{flag} and {self._flags[key]} do not go together. Keep one.")
            self._flags[key] = flag
            section, _, leaf = key.rpartition(".")
            node = self.values.setdefault(section, {}) if section else self.values
            node[leaf] = False if flag.startswith("--no-") else value

    def naming_flags(self) -> contextlib.AbstractContextManager[None]:
        whole = {"input": "input.path", "model": "model.name"}
        short = {key: self._flags[full] for key, full in whole.items() if full in self._flags}
        return naming_flags(self._flags | short)


@contextlib.contextmanager
def naming_flags(flags: dict[str, str]) -> Iterator[None]:
    """`flags` has the flag for each of a job's keys."""

    def renamed(found: re.Match[str]) -> str:
        key = found[1]
        holds_more = ("input.columns", "evaluation.metrics", "data.train", "generation.stop")
        key = next((each for each in holds_more if key.startswith(f"{each}.")), key)
        return flags.get(key, found[0])

    try:
        yield
    except UserError as error:
        raise type(error)(re.sub(r"hyperparameters\.([^\s:]*\w)", renamed, str(error))) from None

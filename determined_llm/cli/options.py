"""Helpers that declare typer commands and options, and the options that commands share."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

from determined_llm.utils.errors import UserError

# A parameter whose metavar is one of these may name a path.
_PATH_METAVARS = {
    "BASE", "CHECKPOINT", "CONFIG", "DIR", "EXTRA", "FILE", "FOLDER", "MODEL", "RUN", "RUN...",
}  # fmt: skip


def _without_types(parameters: list[Any]) -> list[Any]:
    """Hide the type of each boolean flag in the help. The parameters are changed in place."""
    for parameter in parameters:
        if getattr(parameter, "is_flag", False):
            parameter.metavar = ""  # Else the help shows <bool>, as if it took a value.
    return parameters


class CommandGroup(TyperGroup):
    """A group of commands whose help shows no type next to a boolean flag."""

    def get_params(self, ctx: Any) -> list[Any]:
        """Return the parameters, for Typer's parser and help, with no type shown on flags."""
        return _without_types(super().get_params(ctx))


class _Command(TyperCommand):
    def get_params(self, ctx: Any) -> list[Any]:
        """Return the parameters, for Typer's parser and help, with no type shown on flags."""
        return _without_types(super().get_params(ctx))

    def invoke(self, ctx: Any) -> Any:
        """Run the command with `~` expanded in its paths. A shell leaves it in `--out=~/run`."""
        for parameter in self.params:
            if parameter.metavar in _PATH_METAVARS and parameter.name in ctx.params:
                ctx.params[parameter.name] = _with_home(ctx.params[parameter.name])
        return super().invoke(ctx)


def _with_home(value: Any) -> Any:
    """Expand a leading `~` in a parameter's value, which is a path, several paths, or None."""
    if isinstance(value, list | tuple):
        return [_with_home(item) for item in value]
    if value is None:
        return None
    expanded = os.path.expanduser(value)  # noqa: PTH111 - `Path` raises for an unknown user
    return Path(expanded) if isinstance(value, Path) else expanded


def command(app: typer.Typer, panel: str | None, example: str, name: str | None = None) -> Callable:
    """Return a decorator that adds a function to `app` as a command.

    The command is listed in the help under the heading `panel`, and its own help ends with
    `example`.
    """
    return app.command(name, cls=_Command, rich_help_panel=panel, epilog=f"Example: {example}")


def option(metavar: str, meaning: str, *names: str, **more: Any) -> Any:
    """Declare an option that takes a value, such as `--out DIR`, for use in `Annotated`.

    `metavar` stands for the value in the help, and `meaning` is the help's text. Without `names`,
    the option is named after its parameter. Name it if `metavar` is that name in capitals, as typer
    0.27 would then put the option in capitals too.
    """
    return typer.Option(*names, metavar=metavar, help=meaning, show_default=False, **more)


def switch(name: str, meaning: str) -> Any:
    """Declare an option that takes no value, such as `--json`, for use in `Annotated`."""
    return typer.Option(name, help=meaning)


def argument(metavar: str, meaning: str) -> Any:
    """Declare a positional argument, for use in `Annotated`."""
    return typer.Argument(metavar=metavar, help=meaning, show_default=False)


MODEL = "A Hub name, a folder, a run folder, or experiment:ID."
ConfigFile = Annotated[Path, argument("CONFIG", "An experiment file, or a run's job.yaml.")]
Overrides = Annotated[
    list[str] | None, option("KEY=VALUE", "Set a value, as in training.max_steps=10.", "--config")
]
Columns = Annotated[
    list[str] | None, option("ROLE=NAME", "A column's role, as in prompt=Subject.", "--column")
]


def roles(columns: list[str] | None) -> dict[str, str]:
    """Turn the values of `--column ROLE=NAME` into a mapping from role to column name."""
    found: dict[str, str] = {}
    for column in columns or []:
        role, _, name = column.partition("=")
        if not name or role in found:
            raise UserError(f"--column {column}: expected ROLE=NAME, once for each role.")
        found[role] = name
    return found

"""Loads the tools and the environment that a job's `agent` section names.

Both follow TRL's `GRPOTrainer`: a tool is a function with type hints and a Google-style docstring,
and an environment is a class whose public methods are tools.

Example:
    class Guessing:
        def reset(self, seed: int, **row: object) -> str:
            self._secret = random.Random(seed).randint(1, 9)
            self._has_won = False
            return " It is from 1 to 9."

        def guess(self, number: int) -> str:
            '''Guess the number.

            Args:
                number: Your guess.
            '''
            self._has_won |= number == self._secret
            return "right" if number == self._secret else "wrong"

        def get_reward(self) -> float:
            return float(self._has_won)
"""

import asyncio
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

from transformers.utils import get_json_schema

from determined_llm.config.agent import Agent
from determined_llm.utils.errors import UserError, on_one_line
from determined_llm.utils.own_functions import load_function

ENVIRONMENT_KEY = "hyperparameters.agent.environment"
_METHODS_THAT_ARE_NO_TOOLS = ("reset", "get_reward", "respond", "close")


class CallableTool(NamedTuple):
    """A function that the model may call."""

    function: Callable[..., object]
    schema: dict[str, Any]
    """Its description for the chat template, in OpenAI's form."""


class Toolkit:
    """The code of a job's `agent` section, which all episodes share.

    The constructor imports that code, and raises `UserError` if it cannot be used.
    """

    def __init__(self, settings: Agent) -> None:
        self.settings = settings
        self.slots = asyncio.Semaphore(settings.concurrency)
        """Each call of the user's code holds one of these while it runs."""
        self.functions: dict[str, CallableTool] = {}
        """The tools that belong to no environment, by their names."""
        for index, reference in enumerate(settings.tools):
            key = f"hyperparameters.agent.tools.{index}"
            function = _load(reference, key)
            schema = _schema_of(function, key)
            name = schema["function"]["name"]
            self._refuse_taken_name(name, key)
            self.functions[name] = CallableTool(function, schema)

        self._method_schemas: dict[type, dict[str, dict[str, Any]]] = {}
        self.make_environment: Callable[[], object] | None = None
        """The environment's class, or a function that returns an instance."""
        if settings.environment:
            self.make_environment = _load(settings.environment, ENVIRONMENT_KEY)
        if isinstance(self.make_environment, type):
            self._schemas_of_methods(self.make_environment)

    @property
    def may_give_reward(self) -> bool:
        """Return whether the environment has `get_reward`, or may turn out to have it."""
        if isinstance(self.make_environment, type):
            return hasattr(self.make_environment, "get_reward")
        return self.make_environment is not None

    def tools_of(self, environment: object | None) -> dict[str, CallableTool]:
        """Return the tools of an episode by their names: the functions, and then the methods."""
        tools = dict(self.functions)
        if environment is not None:
            for name, schema in self._schemas_of_methods(type(environment)).items():
                tools[name] = CallableTool(getattr(environment, name), schema)
        return tools

    def _schemas_of_methods(self, kind: type) -> dict[str, dict[str, Any]]:
        if kind in self._method_schemas:
            return self._method_schemas[kind]
        if not callable(getattr(kind, "reset", None)):
            raise UserError(
                f"{ENVIRONMENT_KEY}: `{kind.__name__}` has no method `reset`. Add "
                "`def reset(self, **row)`, which begins an episode."
            )
        schemas = {}
        # Look at the class, since looking at an instance would evaluate its properties.
        for name, method in inspect.getmembers(kind, inspect.isfunction):
            if not name.startswith("_") and name not in _METHODS_THAT_ARE_NO_TOOLS:
                self._refuse_taken_name(name, ENVIRONMENT_KEY)
                schemas[name] = _schema_of(method, ENVIRONMENT_KEY)
        self._method_schemas[kind] = schemas
        return schemas

    def _refuse_taken_name(self, name: str, key: str) -> None:
        if name in self.functions:
            raise UserError(f"{key}: two tools are named `{name}`. Rename one.")


def _load(reference: str, key: str) -> Callable[..., object]:
    """Return the user's own object. The guard around it would hide that it is async, or a class."""
    guarded: Any = load_function(reference, key)
    return guarded.__wrapped__


def _schema_of(function: Callable[..., object], key: str) -> dict[str, Any]:
    try:
        return dict(get_json_schema(function))
    except Exception as error:  # Resolving type hints runs the user's code.
        name = getattr(function, "__name__", type(function).__name__)
        remedy = "Give each argument a type hint, and a line under `Args:` in the docstring."
        if key == ENVIRONMENT_KEY:
            remedy += " If it is not meant as a tool, begin its name with `_`."
        raise UserError(
            f"{key}: `{name}` cannot be offered as a tool ({on_one_line(error)}). {remedy}"
        ) from None

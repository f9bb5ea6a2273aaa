"""The rewards of sampled answers: the user's functions, our metrics, and JSON schemas."""

import asyncio
import atexit
import contextlib
import copy
import dataclasses
import functools
import inspect
import math
import numbers
from collections.abc import Awaitable, Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from transformers import TrainerState

from determined_llm.config.agent import Agent
from determined_llm.config.methods import RewardSource
from determined_llm.evaluation.cases import Calls
from determined_llm.evaluation.metrics import check_reference, row_score
from determined_llm.inference.agents.rehearsal import REPLY, rehearsed
from determined_llm.inference.agents.toolkit import Toolkit
from determined_llm.inference.opened_pictures import OpenedPictures, row_with_prompt, text_of
from determined_llm.inference.schemas import follows, read_schema
from determined_llm.inference.trajectories import Trajectory
from determined_llm.rendering.messages import Message
from determined_llm.rendering.records import Chat
from determined_llm.rendering.renderer import Renderer
from determined_llm.utils.errors import UserError, first_line
from determined_llm.utils.own_functions import Exited, load_function, refusing_exits

StoredRow = dict[str, Any]
"""The original data row of a prompt, as kept in the tokenized data. It has these keys:

- "turns": the prompt's messages, with any pictures.
- "reference" and optionally "reference_calls": the dataset's answer and its tool calls.
- "columns": the row's other columns.
- "where": the row's location in its file, for error messages.
- "is_chat": whether the prompt is a chat and not plain text.
"""


@dataclasses.dataclass
class RewardLogs:
    """What the functions passed to TRL's `log_metric` and `log_extra` for one prompt."""

    metrics: list[tuple[str, float]] = dataclasses.field(default_factory=list)
    extra: dict[str, list[str]] = dataclasses.field(default_factory=dict)

    def log_metric(self, name: str, value: float) -> None:
        """Keep a value. The mean of a name's values is reported as a metric."""
        self.metrics.append((str(name), float(value)))

    def log_extra(self, column: str, values: Iterable[object]) -> None:
        """Keep one value for each answer, to show beside the answers in the report."""
        self.extra.setdefault(str(column), []).extend(map(str, values))


@dataclasses.dataclass
class Rollouts:
    """The answers that were sampled for one prompt, as rewards see them.

    Each list has one item for each answer.
    """

    row: StoredRow
    texts: list[str]
    """Each answer as the model wrote it, with any reasoning and tool calls."""
    answers: list[str]
    """Each answer without its reasoning and tool calls."""
    tokens: list[list[int]]
    """The ids that were sampled for each answer."""
    are_truncated: list[bool]
    """Whether each answer was truncated at the token limit."""
    calls: list[Calls] | None = None
    """The tool calls in each answer."""
    logs: RewardLogs = dataclasses.field(default_factory=RewardLogs)
    are_malformed: list[bool] | None = None
    """Whether each answer began a tool call that cannot be read."""
    episodes: list[Trajectory] | None = None
    """With `agent`, each answer's episode. The texts and calls above are then its last reply's."""
    environments: list[object] | None = None
    """With `agent.environment`, each episode's instance, for as long as rewards are computed."""

    @property
    def where(self) -> str:
        """The row's location and the start of its last turn, for error messages."""
        return place_of(self.row)


def place_of(row: StoredRow) -> str:
    """Return a row's location and the start of its last turn, for error messages."""
    return f"{row['where']} of the data ({text_of(row['turns'][-1])!r:.60})"


def as_shown(row: StoredRow, system: str | None, columns: Collection[str]) -> StoredRow:
    """Return a copy of a row in the form that rewards receive.

    If the row has no system turn, `system` is prepended, since the model saw it in its prompt. Any
    of `columns` that the row lacks is set to None, so that a reward function gets the same
    arguments for every row.
    """
    turns = row["turns"]
    if system and turns[0]["role"] != "system":
        turns = [{"role": "system", "content": system}, *turns]
    return row | {"turns": turns, "columns": dict.fromkeys(columns) | row["columns"]}


def _prompt_argument(row: StoredRow, turns: list[Message], pictures: OpenedPictures) -> object:
    """Return a prompt as a function gets it: as turns if the data has chats, else as text."""
    return pictures.in_turns(turns) if row["is_chat"] else "\n\n".join(map(text_of, turns))


def reset_arguments(row: StoredRow) -> dict[str, object]:
    """Return what an environment's `reset` gets of a row: its columns, pictures and prompt."""
    return row_with_prompt(row["columns"], row["turns"], is_chat=row["is_chat"])


def chat_to_score(rollouts: Rollouts, index: int, quote: Callable[[str], str]) -> Chat:
    """Return the prompt with its answer number `index`, as a reward model reads it.

    `quote` escapes the reward model's special tokens. Its template inserts a reply verbatim, so the
    policy could otherwise forge an extra turn.
    """
    turns: list[Message] = list(rollouts.row["turns"])
    if rollouts.episodes:  # Show what the environment said, without the calls and their results.
        episode = rollouts.episodes[index]
        turns[-1] = episode.opening[-1]
        for turn in episode.transcript[:-1]:
            if turn["role"] != "tool" and not turn.get("tool_calls"):
                turns.append({"role": turn["role"], "content": quote(turn["content"])})
    turns.append({"role": "assistant", "content": quote(rollouts.texts[index])})
    return Chat(turns, rollouts.row.get("tools"))


class RewardFunction:
    """A reward that needs no model: a user's function, a built-in metric or a JSON schema."""

    def __init__(self, name: str, source: RewardSource) -> None:
        """Load the function or the schema, and raise `UserError` if it cannot be used."""
        self._key = f"hyperparameters.rewards.{name}"
        self._source = source
        if source.function:
            self._function = load_function(source.function, f"{self._key}.function")
        elif source.json_schema is not None:
            self._schema = read_schema(source.json_schema, f"{self._key}.json_schema")

    def names_argument(self, name: str) -> bool:
        """Return whether this is a user's function with a parameter of this name."""
        return bool(self._source.function) and name in inspect.signature(self._function).parameters

    def check_row(self, row: StoredRow) -> None:
        """If the reward is a metric, raise `UserError` for a missing or unusable reference."""
        if metric := self._source.metric:
            self._require_reference(row)
            reference = row["reference"]
            calls = row.get("reference_calls")
            check_reference(metric, reference, place_of(row), reference_calls=calls, key=self._key)

    def _require_reference(self, row: StoredRow) -> None:
        if not row["reference"] and row.get("reference_calls") is None:
            raise UserError(
                f"{self._key}: {place_of(row)} holds no answer to compare with. Add one, or name "
                "its column in `data.columns.completion`."
            )

    def __call__(self, group: Rollouts, trainer_state: object = None) -> list[float]:
        """Return the rewards of one prompt's answers, as `score` does for several prompts."""
        return self.score([group], trainer_state)[0]

    def score(self, groups: Sequence[Rollouts], trainer_state: object) -> list[list[float]]:
        """Return, for each prompt, the reward of each of its answers.

        A user's function is called once for each prompt, with those of TRL's keyword arguments that
        it accepts, and may be async. If it returns None for an answer, the result is NaN, and only
        the job's other rewards count for that answer. If it raises, or returns anything but one
        finite number or None for each answer, this raises `UserError`.
        """
        if self._source.metric:
            return [self._by_metric(group) for group in groups]
        if not self._source.function:
            return [self._by_schema(group) for group in groups]
        returned = []
        for group in groups:
            with self._explaining_failures(group):
                returned.append(self._function(**self._arguments(group, trainer_state)))
        if any(map(inspect.isawaitable, returned)):
            with refusing_exits():
                returned = _event_loop().run(self._await_all(groups, returned))
        return [self._numbers(group, each) for group, each in zip(groups, returned, strict=True)]

    def _by_schema(self, group: Rollouts) -> list[float]:
        return [float(follows(self._schema, answer)) for answer in group.answers]

    def _by_metric(self, group: Rollouts) -> list[float]:
        self._require_reference(group.row)
        score = functools.partial(
            row_score,
            str(self._source.metric),
            reference=group.row["reference"],
            reference_calls=group.row.get("reference_calls"),
        )
        count = len(group.answers)
        calls = group.calls or [None] * count
        # An episode's calls were made before its last reply.
        expects_calls = self._source.metric == "tool_calls" or group.row.get("reference_calls")
        if group.episodes and expects_calls:
            calls = [episode.tool_calls for episode in group.episodes]
        are_malformed = group.are_malformed or [False] * count
        each = zip(group.answers, calls, group.are_truncated, are_malformed, strict=True)
        return [
            score(answer, calls=made, is_truncated=is_truncated, has_malformed_call=is_malformed)
            for answer, made, is_truncated, is_malformed in each
        ]

    def _arguments(self, group: Rollouts, trainer_state: object) -> dict[str, object]:
        """Return those of TRL's arguments that the function takes."""
        row = copy.deepcopy(group.row)  # The function may change what it gets.
        count = len(group.texts)
        pictures = OpenedPictures(row["turns"])
        prompts = [_prompt_argument(row, row["turns"], pictures)] * count
        completions: list[object]
        if group.episodes:
            openings = [copy.deepcopy(episode.opening[-1]) for episode in group.episodes]
            prompts = [
                _prompt_argument(row, [*row["turns"][:-1], last], pictures) for last in openings
            ]
            completions = [copy.deepcopy(episode.transcript) for episode in group.episodes]
        elif row["is_chat"]:
            completions = [[{"role": "assistant", "content": text}] for text in group.texts]
        else:
            completions = list(group.texts)
        columns = pictures.in_columns(row["columns"])
        if self.names_argument("images"):  # Rows with and without pictures may be mixed.
            columns["images"] = columns.get("images") or []
        arguments = {name: [value] * count for name, value in columns.items()} | {
            "prompts": prompts,
            "completions": completions,
            "trainer_state": trainer_state,
            "log_metric": group.logs.log_metric,
            "log_extra": group.logs.log_extra,
        }
        if any(group.tokens):  # A server gives no token ids.
            arguments["completion_ids"] = copy.deepcopy(group.tokens)
        if group.environments:
            arguments["environments"] = list(group.environments)
        parameters = inspect.signature(self._function).parameters
        if any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
            return arguments
        return {name: value for name, value in arguments.items() if name in parameters}

    async def _await_all(self, groups: Sequence[Rollouts], returned: list[Any]) -> list[Any]:
        """Await all prompts' results concurrently, as in TRL's single call for a whole step."""

        async def finish(group: Rollouts, value: Awaitable[object] | object) -> object:
            with self._explaining_failures(group):
                return await value if inspect.isawaitable(value) else value

        return await asyncio.gather(*map(finish, groups, returned))

    def _numbers(self, group: Rollouts, returned: object) -> list[float]:
        """Check what the user's function returned for one prompt, and make plain floats of it."""
        with self._explaining_failures(group):  # A generator runs the user's code only now.
            values = list(returned) if isinstance(returned, Iterator) else _plain(returned)
        if not isinstance(values, Sequence) or len(values) != len(group.texts):
            raise self._failure(group, f"returned {values!r:.80} for {len(group.texts)} answers")
        rewards = []
        for value in values:
            is_array_of_one = getattr(value, "shape", None) == (1,)
            value = value.item() if is_array_of_one else _plain(value)
            if value is not None and not (isinstance(value, numbers.Real) and math.isfinite(value)):
                raise self._failure(group, f"returned {value!r:.40} for an answer")
            rewards.append(math.nan if value is None else float(value))
        return rewards

    @contextlib.contextmanager
    def _explaining_failures(self, group: Rollouts) -> Iterator[None]:
        """Turn what the user's function raises into an error that names the reward and the row."""
        try:
            yield
        except Exited as error:
            raise Exited(f"{self._key}: on {group.where}, {error}") from None
        except Exception as error:  # It is the user's code.
            problem = f"raised {type(error).__name__}: {first_line(error)}"
            raise self._failure(group, problem) from None

    def _failure(self, group: Rollouts, problem: str) -> UserError:
        return UserError(
            f"{self._key}: on {group.where} it {problem}. It must return a finite number, or "
            "None, for each answer."
        )


def _plain(value: Any) -> Any:
    """Convert a numpy or torch value to a Python list or number. Leave other values alone."""
    return value.tolist() if hasattr(value, "tolist") else value


@functools.cache
def _event_loop() -> asyncio.Runner:
    """Return the run's one event loop. It is reused since async clients are bound to a loop."""
    runner = asyncio.Runner()
    atexit.register(runner.close)
    return runner


def open_functions(sources: Mapping[str, RewardSource]) -> dict[str, RewardFunction]:
    """Return a `RewardFunction` for each of a job's `rewards`, by name, except reward models."""
    return {name: RewardFunction(name, each) for name, each in sources.items() if not each.model}


def check_rewards_exist(sources: Mapping[str, RewardSource], toolkit: Toolkit | None) -> None:
    """Raise `UserError` if the job's only reward would be its environment's, which has none."""
    if toolkit and not sources and not toolkit.may_give_reward:
        raise no_reward()


def no_reward() -> UserError:
    """Return the error for a job whose episodes would get no reward."""
    return UserError(
        "hyperparameters.rewards: the environment has no method `get_reward`, so nothing gives a "
        "reward. Add one of the two."
    )


def try_rewards(
    sources: Mapping[str, RewardSource],
    row: StoredRow | None,
    others: Sequence[StoredRow] = (),
    system: str | None = None,
    agent: Agent | None = None,
    renderer: Renderer | None = None,
) -> Iterator[str]:
    """Test each reward except reward models, and yield a line about each for `detllm check`.

    Args:
        row: The data's first row, for which each reward scores two made-up answers. With None,
            the rewards are only loaded.
        others: Further rows. Their reference answers are checked, and their column names are added
            to `row` with the value None if it lacks them.
        system: The system prompt that the model would be shown.
        agent: The job's `agent`. The rewards then score one short episode, which `renderer` must
            be able to render if it is given.
    """
    functions = open_functions(sources)
    toolkit = Toolkit(agent) if agent else None
    check_rewards_exist(sources, toolkit)
    if row is None:
        for name in functions:
            yield f"The reward `{name}` was not called, as no row could be read here."
        return
    for function in functions.values():
        for each in (row, *others):
            function.check_row(each)
    columns = {column for each in others for column in each["columns"]}
    shown = as_shown(row, system, columns)
    if agent is None:
        texts = [row["reference"] or "42", "I do not know."]
        calls = [row.get("reference_calls"), None]
        group = Rollouts(shown, texts, texts, [[0], [0]], [False, False], calls)
        labels = [f"{text!r:.40}" for text in texts]
        if row.get("reference_calls"):
            labels[0] = "the row's own calls"
        yield from _describe_rewards(functions, group, labels)
        return
    chat = Chat(row["turns"], row.get("tools"))
    with rehearsed(agent, chat, reset_arguments(shown), place_of(row), renderer) as played:
        if not sources and played.episode.reward is None:
            raise no_reward()
        yield played.describe()
        group = Rollouts(shown, [REPLY], [REPLY], [[0]], [False], episodes=[played.episode])
        if agent.environment:
            group.environments = [played.environment]
        yield from _describe_rewards(functions, group, [repr(REPLY)])


def _describe_rewards(
    functions: Mapping[str, RewardFunction], group: Rollouts, labels: list[str]
) -> Iterator[str]:
    for name, function in functions.items():
        values = function(group, TrainerState(max_steps=1))
        pairs = zip(values, labels, strict=True)
        shown = " and ".join(f"{value:g} for {label}" for value, label in pairs)
        yield f"On the first row, the reward `{name}` gives {shown}."

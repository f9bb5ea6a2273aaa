"""`detllm chat`: a conversation with a model in the terminal, or from a pipe."""

import contextlib
import dataclasses
import sys
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TextIO

import torch

from determined_llm.config.engines import EngineConfig
from determined_llm.config.inference import Generation
from determined_llm.config.job import Job
from determined_llm.data.pictures.files import picture_at
from determined_llm.data.pictures.written import AND, NO_COLUMN
from determined_llm.data.reading.layouts import Layouts
from determined_llm.data.reading.prompts import PromptTemplate, SavedPrompt
from determined_llm.data.reading.rows import Row
from determined_llm.forward.cpu_layers import speed_up
from determined_llm.inference.agents.partner import Partner, close_all
from determined_llm.inference.agents.toolkit import Toolkit
from determined_llm.inference.engines import open_engine
from determined_llm.inference.episodes import Start, sample_episodes
from determined_llm.inference.inputs import template_of
from determined_llm.inference.model import InferenceModel
from determined_llm.inference.requests import Request, broken_model
from determined_llm.inference.settings import completed, with_template_settings_of
from determined_llm.inference.trajectories import turn_lines
from determined_llm.models.bases import other_model
from determined_llm.models.loading import CPU, ModelSpec
from determined_llm.plan import Hardware, make_plan
from determined_llm.rendering.messages import Message
from determined_llm.rendering.records import Chat
from determined_llm.rendering.renderer import RenderSettings
from determined_llm.utils.console import log, printable
from determined_llm.utils.errors import UserError
from determined_llm.utils.own_functions import refusing_exits

_COMMANDS = ("/reset", "/quit")
_ATTACH = "/image"
# A tokenizer decodes an incomplete UTF-8 sequence to this character.
_REPLACEMENT_CHARACTER = "\ufffd"


class _TypedTurn(NamedTuple):
    cells: dict[str, str]
    """The line that was typed for each placeholder of the prompt template."""
    pictures: list[str]
    """The files of the turn's pictures."""


@refusing_exits()
def chat(job: Job, against: str | None, pictures: Sequence[str] = ()) -> None:
    """Read user turns from standard input until it ends, and print the replies of the job's model.

    `against` optionally names a second model that also answers each turn. The value "base" means
    the model that the first was fine-tuned from. `pictures` are files that go with the first turn.
    Raise `UserError` for a reward model, and for settings that a chat cannot apply.
    """
    if job.generation.n > 1 or job.generation.logprobs or job.generation.chat is False:
        raise UserError(
            "A chat shows one answer, in the chat template. Remove `n`, `logprobs` and `chat`."
        )
    if job.engine.model_fields_set:
        raise UserError("A chat runs the model in this process. Remove `engine`.")
    if job.has_environment:
        raise UserError("In a chat you take the environment's place. Remove `agent.environment`.")
    job = job.model_copy(update={"input": None})
    with contextlib.ExitStack() as stack:
        speakers = [
            stack.enter_context(contextlib.closing(speaker)) for speaker in _speakers(job, against)
        ]
        log.info("Type /reset to forget the history, and /quit or Ctrl-D to leave.")
        is_blind = not all(speaker.takes_pictures for speaker in speakers)
        if not is_blind:
            log.info("Type %s FILE to attach a picture to your next turn.", _ATTACH)
        for file in pictures:
            _check_picture(file, "--image", is_blind=is_blind)
        columns = max((speaker.text_columns for speaker in speakers), key=len)
        places = max(len(speaker.picture_columns) for speaker in speakers)
        turns = _read_turns(columns, list(pictures), places=places, is_blind=is_blind)
        for number, turn in enumerate(turns):
            if turn == "/quit":
                return
            for speaker in speakers:
                if isinstance(turn, str):
                    speaker.reset()
                else:
                    speaker.answer(turn, number)


def _speakers(job: Job, against: str | None) -> Iterator["_Speaker"]:
    """Load and yield the job's model, and then the `against` model if there is one.

    The second model is prompted like the first, with the same system prompt and prompt template.
    The exception is a model other than "base" that has saved prompt settings, which uses its own.
    """
    spec = ModelSpec.of(job.base_model, images=job.images)
    yield _Speaker(spec, job, prompted_as=spec, label="[tuned] " if against else "")
    if against:
        other = ModelSpec.of(other_model(job.base_model, spec, against, "--against"))
        has_own_prompt = against != "base" and SavedPrompt.of(other.tokenizer) != SavedPrompt()
        prompted_as = other if has_own_prompt else spec
        if not has_own_prompt:
            job = with_template_settings_of(spec, job, other)
        if other.pictures:
            other = ModelSpec.of(other.settings, images=job.images)
        yield _Speaker(other, job, prompted_as=prompted_as, label=f"[{printable(against)}] ")


def _read_turns(
    columns: list[str], pictures: list[str], *, places: int, is_blind: bool
) -> Iterator[_TypedTurn | str]:
    """Yield each command as a string, and each user turn, until the input ends.

    `columns` are the prompt template's placeholders for text. A turn reads one line for each. If
    there are none, each line names a picture, until the template's `places` for them are filled.
    `pictures` go with the first turn.
    """
    cells: dict[str, str] = {}
    with contextlib.suppress(EOFError):
        while True:
            if len(cells) == len(columns) and (cells or len(pictures) >= max(places, 1)):
                yield _TypedTurn(cells, pictures)
                cells = {}
                pictures = []
            column = columns[len(cells)] if columns else "picture"
            line = input(f"{column}> " if sys.stdin.isatty() else "")
            command, _, argument = line.strip().partition(" ")
            if line.strip() in _COMMANDS:
                if line.strip() == "/reset":
                    pictures = []
                yield line.strip()
            elif command == _ATTACH:
                pictures += _attached(argument, is_blind=is_blind)
            elif line.strip() and not columns:
                pictures += _attached(line, is_blind=is_blind)
            elif line.strip() or cells:  # An empty line does not begin a turn.
                cells[column] = line


def _attached(typed: str, *, is_blind: bool) -> list[str]:
    """Return the picture's file that was typed, or nothing if a person can type it again."""
    file = typed.strip().strip("'\"")  # A terminal quotes a file that is dragged into it.
    try:
        _check_picture(file, _ATTACH, is_blind=is_blind)
    except UserError as error:
        if not sys.stdin.isatty():  # The next line would be answered without its picture.
            raise
        log.warning("%s", error)
        return []
    return [file]


def _check_picture(file: str, where: str, *, is_blind: bool) -> None:
    if is_blind:
        raise UserError(f"{where}: with this model only text can be used. Remove the picture.")
    picture_at(file, where)


class _Speaker:
    """One model in the chat, with its own history.

    `prompted_as` is the model whose saved system turn and prompt template are used. `label` is
    printed before each reply.
    """

    def __init__(self, spec: ModelSpec, job: Job, *, prompted_as: ModelSpec, label: str) -> None:
        job = completed(job, prompted_as)
        saved = SavedPrompt.of(prompted_as.tokenizer)
        self._template = template_of(job.generation) or PromptTemplate(
            saved.prompt_template or "{you}", "data"
        )
        self.takes_pictures = spec.pictures is not None
        in_template = self._template.picture_names((saved.columns or {}).get("image"))
        self.picture_columns = (in_template or ["images"]) if spec.pictures else []
        self.text_columns = [n for n in self._template.names if n not in self.picture_columns]
        """The placeholders of the prompt template that take a line of text."""
        if spec.is_reward_model:
            raise UserError(f"{spec.settings.name} is a reward model. Use `detllm infer`.")
        self._label = label
        self._settings = job.generation
        self._toolkit = Toolkit(job.agent) if job.agent else None
        self._renderer = spec.renderer(RenderSettings.for_generation(job.generation))
        self._engine = open_engine(_load(spec, job))
        self._history: list[Message] = []
        self.reset()

    def reset(self) -> None:
        """Clear the history, keeping only the system prompt."""
        system = self._settings.system
        self._history = [] if system is None else [{"role": "system", "content": system}]

    def answer(self, typed: _TypedTurn, number: int) -> None:
        """Fill the prompt template with a turn, stream the reply, and add both to the history.

        `number` is the turn's index, which gives each turn different random numbers. If the turn
        fails, the history is left unchanged.
        """
        turns = [*self._history, self._user_turn(typed)]
        printer = _ReplyPrinter(self._settings)
        print(self._label, end="", flush=True)
        # With tools, a reply is shown once it ends, since only then are its calls told from text.
        listener = None if self._toolkit else printer.show_so_far
        request = Request(number, Chat(turns), self._settings, listener=listener)
        partners = [Partner(self._toolkit, {}, "the turn", seed=0)] if self._toolkit else []
        start = Start(request, Chat(turns), partners=partners, watcher=printer.show_turn)
        try:
            ((episode,),) = sample_episodes(self._engine, self._renderer, [start])
        finally:
            close_all(partners)
        print(flush=True)
        if episode.fault:
            raise UserError(episode.fault)
        if episode.is_broken:
            raise broken_model(f"Cannot answer {episode.error}")
        if episode.error:
            without_row = episode.error.partition(": ")[2]
            log.warning("%s Type /reset to begin anew.", without_row)
            return
        *earlier, last = episode.transcript
        if last.get("tool_calls"):
            log.warning("The model still calls tools after `agent.max_turns` replies.")
        self._history = [*turns, *earlier, {"role": "assistant", "content": last["content"]}]

    def _user_turn(self, typed: _TypedTurn) -> Message:
        cells: dict[str, object] = dict(typed.cells)
        # Use this model's name for the placeholder, since the two models' templates may differ.
        if len(self.text_columns) == len(cells) == 1:
            cells = dict(zip(self.text_columns, cells.values(), strict=True))
        # Each placeholder takes one picture, and the last one takes the rest.
        for number, column in enumerate(self.picture_columns):
            end = None if column == self.picture_columns[-1] else number + 1
            if typed.pictures or column in self._template.names:
                cells[column] = typed.pictures[number:end]
        layouts = Layouts({"image": AND.join(self.picture_columns) or NO_COLUMN}, for_prompts=True)
        row = Row("the turn", cells)
        turn, _ = layouts.templated_turn(row, self._template, unused=(), is_typed=True)
        return turn

    def close(self) -> None:
        """Close the engine."""
        self._engine.close()


def _load(spec: ModelSpec, job: Job) -> InferenceModel:
    """Load a model on one device, to answer one row at a time."""
    plan = make_plan(job, Hardware.detect(1))
    device = CPU if plan.hardware.is_cpu else torch.accelerator.current_accelerator() or CPU
    weights = spec.for_answering(plan.precision.weights, device)
    speed_up(weights)
    one_row = plan.job.model_copy(update={"engine": EngineConfig(batch_size=1)})
    return InferenceModel.of_weights(dataclasses.replace(plan, job=one_row), None, spec, weights)


class _ReplyPrinter:
    """Streams replies: their text to standard output, and all else to standard error."""

    def __init__(self, settings: Generation) -> None:
        self._printed_reasoning = 0
        self._printed_text = 0
        self._held_back = max(map(len, settings.stop), default=1) - 1

    def show_so_far(self, reasoning: str | None, text: str) -> None:
        """Print the new part of an unfinished reply, holding back an end that may still change.

        The end may be an incomplete UTF-8 character, or the beginning of a stop string.
        """
        certain = text[: max(len(text) - self._held_back, 0)]
        self.show(
            (reasoning or "").rstrip(_REPLACEMENT_CHARACTER), certain.rstrip(_REPLACEMENT_CHARACTER)
        )

    def show_turn(self, turn: Message) -> None:
        """Print the rest of a finished reply and its calls, or a tool's result."""
        lines = turn_lines(turn)
        if turn["role"] == "assistant":
            self.show(turn.get("reasoning_content"), turn["content"])
            calls = turn.get("tool_calls", [])
            lines = lines[len(lines) - len(calls) :]
            if calls and self._printed_text:
                print(flush=True)  # End the line of the text before the calls.
            self._printed_reasoning = 0
            self._printed_text = 0
        for line in lines:
            print(printable(line), flush=True, file=sys.stderr)

    def show(self, reasoning: str | None, text: str) -> None:
        """Print all of the reasoning and the text that has not been printed yet."""
        self._printed_reasoning = _print_rest(reasoning or "", self._printed_reasoning, sys.stderr)
        self._printed_text = _print_rest(text, self._printed_text, sys.stdout)


def _print_rest(text: str, printed: int, stream: TextIO) -> int:
    """Print `text[printed:]`, and return the total number of characters printed so far."""
    print(printable(text[printed:]), end="", flush=True, file=stream)
    return max(printed, len(text))

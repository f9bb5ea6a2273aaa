"""`detllm chat`: a conversation with a model in the terminal, or from a pipe."""

import contextlib
import sys
from collections.abc import Iterator

import torch

from determined_llm.config.inference_settings import Generation
from determined_llm.config.job import Job
from determined_llm.data.reading.prompts import PromptTemplate, SavedPrompt
from determined_llm.data.reading.rows import Row
from determined_llm.forward.cpu_layers import speed_up
from determined_llm.inference.engines.finite import refuse_broken
from determined_llm.inference.engines.local.scheduler import LocalEngine
from determined_llm.inference.inputs import template_of
from determined_llm.inference.requests import Request
from determined_llm.inference.settings import completed
from determined_llm.models.bases import other_model
from determined_llm.models.loading import CPU, ModelSpec
from determined_llm.plan import Hardware, make_plan
from determined_llm.rendering.messages import Message
from determined_llm.rendering.records import Chat
from determined_llm.utils.console import log, printable
from determined_llm.utils.errors import UserError
from determined_llm.utils.own_functions import refusing_exits


class _Speaker:
    """A model, with its own side of the history."""

    def __init__(self, spec: ModelSpec, asked_as: ModelSpec, job: Job, label: str) -> None:
        job, saved = completed(job, asked_as), SavedPrompt.of(asked_as.tokenizer).prompt_template
        self.template = template_of(job.generation) or PromptTemplate(saved or "{you}", "data")
        if spec.gives_scores:
            raise UserError(f"{spec.settings.name} is a reward model. Use `detllm infer`.")
        self._label, self._settings = label, job.generation
        plan = make_plan(job, Hardware.detect(1))
        device = CPU if plan.hardware.is_cpu else torch.accelerator.current_accelerator() or CPU
        dtype = plan.precision.weights
        model = spec.for_use(dtype, device, merge=spec.merges_without_loss(dtype))
        speed_up(model)
        self._engine = LocalEngine(model, spec.tokenizer, 1, memory_share=1.0)
        self.reset()

    def reset(self) -> None:
        system = self._settings.system
        self._turns: list[Message] = (
            [] if system is None else [{"role": "system", "content": system}]
        )

    def answer(self, cells: dict[str, str], number: int) -> None:
        if len(self.template.names) == len(cells) == 1:
            cells = dict(zip(self.template.names, cells.values(), strict=True))
        text = self.template.fill(Row("the turn", cells))
        turns, stream = [*self._turns, {"role": "user", "content": text}], _Stream(self._settings)
        print(self._label, end="", flush=True)
        request = Request(number, Chat(turns), self._settings, listener=stream.show)
        (answer,) = (each for batch in self._engine.answers(iter([request])) for each in batch)
        stream.show(answer.reasoning, answer.text, is_last=True)
        print(flush=True)
        refuse_broken(answer)
        if answer.error:
            log.warning("%s Type /reset to begin anew.", answer.error.partition(": ")[2])
        else:
            self._turns = [*turns, {"role": "assistant", "content": answer.text}]


class _Stream:
    """Prints what is new of an answer. Reasoning goes to the log's stream."""

    def __init__(self, settings: Generation) -> None:
        self._shown, self._unsure = [0, 0], max(map(len, settings.stop), default=1) - 1

    def show(self, reasoning: str | None, text: str, is_last: bool = False) -> None:
        if not is_last:  # The end may be half a character, or the start of a stop text.
            reasoning = (reasoning or "").rstrip("\ufffd")
            text = text[: max(len(text) - self._unsure, 0)].rstrip("\ufffd")
        parts = [(reasoning or "", sys.stderr), (text, sys.stdout)]
        for number, (said, stream) in enumerate(parts):
            print(printable(said[self._shown[number] :]), end="", flush=True, file=stream)
            self._shown[number] = max(self._shown[number], len(said))


def _turns(names: list[str]) -> Iterator[dict[str, str] | str]:
    """A line for each of a template's columns, or a command."""
    with contextlib.suppress(EOFError):
        while True:
            cells: dict[str, str] = {}
            while len(cells) < len(names):
                name = names[len(cells)]
                line = input(f"{name}> " if sys.stdin.isatty() else "")
                if line.strip() in ("/reset", "/quit"):
                    yield line.strip()
                elif line.strip() or cells:
                    cells[name] = line
            yield cells


@refusing_exits()
def chat(job: Job, against: str | None) -> None:
    if job.generation.n > 1 or job.generation.logprobs or job.generation.chat is False:
        raise UserError(
            "A chat shows one answer, in the chat template. Remove `n`, `logprobs` and `chat`."
        )
    if job.engine.model_fields_set:
        raise UserError("A chat runs the model in this process. Remove `engine`.")
    spec = ModelSpec.of(job.base_model)
    job = job.model_copy(update={"input": None})
    speakers = [_Speaker(spec, spec, job, "[tuned] " if against else "")]
    if against:
        other = ModelSpec.of(other_model(job.base_model, spec, against, "--against"))
        has_own = against != "base" and SavedPrompt.of(other.tokenizer) != SavedPrompt()
        speakers.append(
            _Speaker(other, other if has_own else spec, job, f"[{printable(against)}] ")
        )
    log.info("Type /reset to forget the history, and /quit or Ctrl-D to leave.")
    names = max((each.template.names for each in speakers), key=len)
    for number, turn in enumerate(_turns(names)):
        if turn == "/quit":
            return
        for speaker in speakers:
            if isinstance(turn, str):
                speaker.reset()
            else:
                speaker.answer(turn, number)

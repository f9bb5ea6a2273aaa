"""Writes an Ollama Modelfile that formats prompts exactly as `detllm infer` does.

Ollama needs a Go template instead of the Jinja chat template. Most chat templates only put fixed
text between the turns, and that text depends only on the roles on either side. We call each such
text, including the text before the first turn and after the last, a "joint".

The joints are extracted by rendering sample conversations, and a Go template is generated that
inserts them. If the joints do not reproduce the samples, no Modelfile is written.
"""

import dataclasses
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from transformers import PreTrainedTokenizerBase

from determined_llm.data.reading.prompts import SavedPrompt
from determined_llm.rendering.messages import Message
from determined_llm.rendering.replies import ReplyFormat
from determined_llm.rendering.templates import Template, adds_bos
from determined_llm.storage import files
from determined_llm.utils.console import log
from determined_llm.utils.errors import UserError

# These two stand in for roles, before the first turn and after the last.
_START = "start"
_END = "end"
_SYSTEM = "system"
_USER = "user"
_ASSISTANT = "assistant"
# The orders of roles that the Go template must get right.
_DIALOGUES = [[_USER], [_USER, _ASSISTANT, _USER], [_USER, _ASSISTANT] * 3 + [_USER]]
_WITH_SYSTEM = [[_SYSTEM, *roles] for roles in _DIALOGUES]
# Optional orders. The Go template supports each one only if the joints can reproduce it.
_UNUSUAL = [
    [_ASSISTANT, _USER],
    [_SYSTEM, _ASSISTANT, _USER],
    [_USER, _ASSISTANT, _SYSTEM, _USER],
]
_MARKER = re.compile(r"detllmTurn\d+x")

# Go's templates have no function that trims, so this one calls itself for each character.
_TRIM = r"""{{- define "trim" }}{{ if . }}
  {{- $end := len (slice . 1) }}
  {{- if eq (slice . 0 1) " " "\t" "\r" "\n" }}{{ template "trim" (slice . 1) }}
  {{- else if eq (slice . $end) " " "\t" "\r" "\n" }}{{ template "trim" (slice . 0 $end) }}
  {{- else }}{{ . }}{{ end }}
{{- end }}{{ end }}"""
# A Go template can raise an error only by calling a template that does not exist.
_REFUSAL = '{{ template "this model takes no turns in this order" . }}'

_RenderTurns = Callable[[Sequence[str], Sequence[str]], str]
"""Given the roles and the contents of some turns, returns the chat template's prompt."""


class _InexpressibleError(Exception):
    """Its message says why no Modelfile would be right."""


@dataclasses.dataclass
class Joints:
    """The fixed text that a chat template puts around the turns of a prompt."""

    between: dict[tuple[str, str], str]
    """The text for each pair of neighbouring roles, among which are `start` and `end`."""
    trimmed: set[str]
    """The roles whose content loses the white space around it."""

    def join(self, roles: Sequence[str], contents: Sequence[str]) -> str:
        """Return the prompt that the Go template makes of these turns."""
        text = ""
        previous = _START
        for role, content in zip(roles, contents, strict=True):
            text += self.between[previous, role]
            text += content.strip() if role in self.trimmed else content
            previous = role
        return text + self.between[previous, _END]


def write_modelfile(folder: Path, weights: str, tokenizer: PreTrainedTokenizerBase) -> None:
    """Write `folder/Modelfile` for the GGUF file named `weights`, which lies in that folder.

    If no Modelfile can give this tokenizer's prompts, write none and log a warning that says why.
    """
    try:
        lines = [f"FROM ./{weights}", *_prompt_lines(tokenizer)]
    except (_InexpressibleError, UserError) as reason:
        log.warning(
            "The export has no Modelfile, as Ollama would give the model a wrong prompt. %s "
            "Serve %s with `llama-server --jinja`, or write a Modelfile with a TEMPLATE.",
            reason,
            weights,
        )
        return
    lines += ["PARAMETER temperature 0", "PARAMETER repeat_penalty 1"]
    files.write_text(folder / "Modelfile", "\n".join(lines) + "\n")


def _prompt_lines(tokenizer: PreTrainedTokenizerBase) -> list[str]:
    """Return the Modelfile's TEMPLATE, and a line for each stop token."""
    if not tokenizer.chat_template:  # Pass the prompt through unchanged, as `infer` does.
        return ["TEMPLATE {{ .Prompt }}"]
    if tokenizer("a")["input_ids"][-1] == tokenizer.eos_token_id:
        raise _InexpressibleError("The tokenizer would end each prompt with its end-of-text token.")
    template = Template(tokenizer, system=SavedPrompt.of(tokenizer).system)
    lines = [f'TEMPLATE """{_go_template(find_joints(tokenizer, template))}"""']
    stops = [*ReplyFormat(tokenizer, template).stop_tokens, tokenizer.eos_token]
    for stop in dict.fromkeys(stops):
        if '"' in stop or not stop.isprintable():  # A Modelfile has no escapes.
            raise _InexpressibleError(f"A Modelfile cannot quote {stop!r}, which ends a reply.")
        lines.append(f'PARAMETER stop "{stop}"')
    return lines


def find_joints(tokenizer: PreTrainedTokenizerBase, template: Template) -> Joints:
    """Return the fixed texts that the chat template puts around turns.

    Raise `_InexpressibleError` if the template does more than insert fixed text and trim
    whitespace. The joints leave out a BOS token that the tokenizer adds, since Ollama adds it too.
    """
    bos = tokenizer.bos_token if adds_bos(tokenizer) else ""

    def render(roles: Sequence[str], contents: Sequence[str]) -> str:
        turns: list[Message] = [
            {"role": role, "content": content}
            for role, content in zip(roles, contents, strict=True)
        ]
        return template.try_render(template.text, turns, to_reply=True).removeprefix(bos)

    joints = Joints({}, _trimmed_roles(render))
    # Some templates refuse or drop a system turn. The Go template then refuses it.
    takes_system = _markers(1)[0] in render([_SYSTEM, _USER], _markers(2))
    required = _DIALOGUES + _WITH_SYSTEM if takes_system else _DIALOGUES
    for roles in required:
        extended = _extended(joints, roles, render)
        if extended is None:
            raise _InexpressibleError(
                "The chat template does more than put fixed text between turns, when their roles "
                f"are: {', '.join(roles)}."
            )
        joints = extended
    for roles in _UNUSUAL:
        joints = _extended(joints, roles, render) or joints
    return joints


def _markers(count: int) -> list[str]:
    """Return contents for sample turns, which can be found again in the rendered text."""
    return [f"detllmTurn{index}x" for index in range(count)]


def _trimmed_roles(render: _RenderTurns) -> set[str]:
    trimmed = set()
    for roles in ([_USER, _ASSISTANT, _USER], [_SYSTEM, _USER]):
        markers = _markers(len(roles))
        text = render(roles, [f"\t{marker}\t" for marker in markers])
        for role, marker in zip(roles, markers, strict=True):
            if marker in text and f"\t{marker}\t" not in text:
                trimmed.add(role)
    return trimmed


def _extended(joints: Joints, roles: Sequence[str], render: _RenderTurns) -> Joints | None:
    """Return `joints` plus the joints of a conversation with these roles.

    Return None if the combined joints do not reproduce the chat template's output.
    """
    markers = _markers(len(roles))
    text = render(roles, markers)
    if _MARKER.findall(text) != markers:
        return None
    pairs = zip([_START, *roles], [*roles, _END], strict=True)
    found = dict(zip(pairs, _MARKER.split(text), strict=True))
    extended = Joints(found | joints.between, joints.trimmed)
    awkward = [f' \n{index}: "Ab" <é> & {{c}}\r\n\n  d\\ \n' for index in range(len(roles))]
    if any(extended.join(roles, each) != render(roles, each) for each in (markers, awkward)):
        return None
    return extended


def _go_template(joints: Joints) -> str:
    """Return a Go template that has one branch for each pair of neighbouring roles."""
    lines = [_TRIM] if joints.trimmed else []
    lines += [f'{{{{- $last := "{_START}" }}}}', "{{- range .Messages }}"]
    keyword = "if"
    for (previous, role), text in joints.between.items():
        if role == _END:
            continue
        content = 'template "trim" .Content' if role in joints.trimmed else ".Content"
        lines += [
            f'  {{{{- {keyword} and (eq $last "{previous}") (eq .Role "{role}") }}}}',
            f"    {{{{- {_go_string(text)} }}}}{{{{ {content} }}}}{{{{ $last = .Role }}}}",
        ]
        keyword = "else if"
    # Ollama truncates a long conversation at any turn, so an assistant turn may come first. If the
    # chat template has no joint for that, skip the turn. Any other unknown order is an error.
    lines += [
        f'  {{{{- else if and (eq $last "{_START}" "{_SYSTEM}") (eq .Role "{_ASSISTANT}") }}}}',
        "  {{- else }}" + _REFUSAL + "{{ end }}",
        "{{- end }}",
    ]
    # After an assistant's turn nothing is added, so that the model continues it.
    ending = _go_string(joints.between[_USER, _END])
    lines.append(f'{{{{- if eq $last "{_USER}" }}}}{{{{ {ending} }}}}{{{{ end }}}}')
    return "\n".join(lines)


def _go_string(text: str) -> str:
    """Return a Go literal of printable ASCII with no quote inside, which a Modelfile keeps."""

    def escape(found: re.Match[str]) -> str:
        code = ord(found[0])
        if found[0] == "\n":
            return r"\n"
        return f"\\u{code:04x}" if code <= 0xFFFF else f"\\U{code:08x}"

    return '"' + re.sub(r'["\\]|[^ -~]', escape, text) + '"'

"""The part of a model card that says how to serve the model with tools."""

import re

from transformers import PreTrainedTokenizerBase

from determined_llm.rendering.messages import Message
from determined_llm.rendering.renderer import Renderer
from determined_llm.utils.errors import UserError

# vLLM cannot derive a parser from a chat template, so a user must name one. This table picks it by
# how a call begins, whatever the model's family. The first entry that matches counts.
VLLM_PARSERS = {
    r'<tool_call>\s*\{"name": "get_weather", "arguments"': "hermes",
    r"<tool_call>\s*<function=": "qwen3_coder",
    r"<tool_call>get_weather\n<arg_key>": "glm45",
    r"<tool_call>get_weather<arg_key>": "glm47",
    r'^\{"name": "get_weather", "parameters"': "llama3_json",
    r"\[TOOL_CALLS\]": "mistral",
    r"<\|tool_call>call:": "gemma4",
    r"<\|tool_call_start\|>\[": "lfm2",
    r"<function_calls>get_weather\(": "olmo3",
    r"call▁begin.>function<": "deepseek_v3",
    r"call▁begin.>get_weather<": "deepseek_v31",
    r"DSML. calls>": "deepseek_v41",
    r"<\|content_invoke_tool_json\|>": "inkling",
    r"<atem:function_calls>": "muse",
    r"to=functions\.": "openai",
}


def sample_call(renderer: Renderer) -> str:
    """Return a call of `get_weather` as the template writes it, or "" if it writes no calls."""
    if renderer.template_for_tools != renderer.template:  # A server would leave the tools out.
        return ""
    function = {"name": "get_weather", "arguments": {"city": "Paris"}}
    call = {"id": "call00001", "type": "function", "function": function}
    turn: Message = {"role": "assistant", "content": "", "tool_calls": [call]}
    return renderer.call_reader.write_answer(turn).strip()


def vllm_parser(call: str) -> str | None:
    """Return the name of vLLM's parser for a `sample_call`, if one is known."""
    return next((name for start, name in VLLM_PARSERS.items() if re.search(start, call)), None)


def tools_section(tokenizer: PreTrainedTokenizerBase) -> list[str]:
    """Return the card's paragraphs on tools, or none if the chat template has no place for them."""
    try:
        call = sample_call(Renderer(tokenizer)) if tokenizer.chat_template else ""
    except UserError:  # Another tool's model may have a template that we cannot render.
        return []
    if not call:
        return []
    parser = vllm_parser(call)
    # The fence is longer than any in the template's text, which therefore stays text.
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", call))])
    commands = [
        "detllm infer --model MODEL --input rows.jsonl --output answers.jsonl",
        f"vllm serve MODEL --enable-auto-tool-choice --tool-call-parser {parser or 'PARSER'}",
    ]
    advice = "`MODEL` is this folder or repository."
    if parser is None:
        advice += " For `PARSER`, choose the one in `vllm serve --help=all` that reads this form."
    return [
        "## Tools",
        "Give the model its tools in `tools`, as in OpenAI's API. It writes a call in this form:",
        f"{fence}text\n{call}\n{fence}",
        f"These commands return the calls in `tool_calls`. {advice}",
        "\n".join(["```bash", *commands, "```"]),
    ]

"""Runs in vLLM's environment, and gives the cases in `cases.json` to its parsers and grammars."""

import json
from pathlib import Path
from types import SimpleNamespace

import llguidance
import llguidance.hf
from transformers import AutoTokenizer
from vllm.config import StructuredOutputsConfig
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.parser.parser_manager import ParserManager
from vllm.sampling_params import SamplingParams, StructuredOutputsParams
from vllm.v1.structured_output.backend_guidance import serialize_guidance_grammar
from vllm.v1.structured_output.backend_types import StructuredOutputOptions

PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "get_weather", "parameters": PARAMETERS}}]


def calls_in(text, parser_name, tokenizer):
    request = ChatCompletionRequest(messages=[], tools=TOOLS, tool_choice="auto")
    parser = ParserManager.get_parser(parser_name, enable_auto_tools=True, tokenizer=tokenizer)
    _, _, calls = parser(tokenizer, request.tools).parse(
        text, request, enable_auto_tools=True, model_output_token_ids=tokenizer.encode(text)
    )
    return [{"name": call.name, "arguments": json.loads(call.arguments)} for call in calls or ()]


def backend_for(grammar, tokenizer):
    settings = SamplingParams(structured_outputs=StructuredOutputsParams(grammar=grammar))
    model = SimpleNamespace(is_diffusion=False)
    settings._validate_structured_outputs(model, StructuredOutputsConfig(), tokenizer)
    return settings.structured_outputs._backend


def allows(grammar, tokens, tokenizer):
    serialized = serialize_guidance_grammar(StructuredOutputOptions.GRAMMAR, grammar)
    matcher = llguidance.LLMatcher(llguidance.hf.from_tokenizer(tokenizer), serialized, log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    return matcher.consume_tokens(tokens) and matcher.is_accepting()


def attempt(function, *arguments):
    """Return a failure as text, so that one run shows all of them."""
    try:
        return function(*arguments)
    except Exception as error:
        return repr(error)


found = {}
for family, case in json.loads(Path("cases.json").read_text()).items():
    tokenizer = AutoTokenizer.from_pretrained(family)
    grammars = case["grammars"]
    found[family] = {
        "calls": case["parser"] and attempt(calls_in, case["call"], case["parser"], tokenizer),
        "backends": [attempt(backend_for, each, tokenizer) for each in grammars],
        "allows_the_call": [attempt(allows, each, case["tokens"], tokenizer) for each in grammars],
    }
Path("found.json").write_text(json.dumps(found))

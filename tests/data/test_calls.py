"""Reading a reply is the inverse of rendering it, for every template that TRL ships."""

import json
import random

import pytest

from determined_llm.rendering.records import Chat
from tests.support.calls import (
    FAMILIES,
    QUESTION,
    TOOLS,
    functions,
    random_reply,
    renderer_of,
    taught,
)


def read_text(renderer, text, tools=TOOLS, finished=True):
    prompt = renderer.prompt(Chat([QUESTION], tools))
    tokens = renderer.tokenizer.encode(text, add_special_tokens=False)
    return renderer.read(prompt, tokens, tools, finished=finished)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_rendered_reply_is_read_back(family):
    renderer = renderer_of(family)
    rng = random.Random(family)
    for _ in range(25):
        turn = random_reply(rng, family)
        prompt, tokens = taught(renderer, turn)
        message, is_malformed, _ = renderer.read(prompt, tokens, TOOLS)
        shown = renderer.tokenizer.decode(tokens)
        assert not is_malformed, shown
        assert message["content"].strip() == turn["content"], shown
        assert message.get("reasoning_content") == turn.get("reasoning_content"), shown
        # As JSON, so that 1, 1.0 and true differ.
        assert json.dumps(functions(message), sort_keys=True) == json.dumps(
            functions(turn), sort_keys=True
        ), shown

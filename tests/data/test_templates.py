"""Every text chat template that TRL ships, held to the labelling rules and to TRL's own masks."""

import datetime
import json
import re

import jinja2
import pytest
from transformers import AutoTokenizer

from determined_llm.config.data import Source
from determined_llm.data.reading.rows import Row
from determined_llm.data.tokens.encoding import EncodingConfig
from determined_llm.rendering.example import Example
from determined_llm.rendering.records import Chat
from determined_llm.rendering.renderer import Renderer, RenderSettings
from determined_llm.rendering.serving import prepare_for_servers
from tests.support import tiny
from tests.support.data import TRL_TEMPLATES, learned_runs, published_tokenizer

# These take content only as a list of images and texts.
FOR_IMAGES = {"idefics2", "idefics3", "llava_next", "smolvlm"}
ALL = {path.stem for path in TRL_TEMPLATES.glob("*.jinja")}
FAMILIES = sorted(name for name in ALL - FOR_IMAGES if not name.endswith("_training"))
# One for each way of writing a reply.
UNLIKE = [
    "cohere2", "deepseek_r1_distill", "deepseekv3", "gemma3", "gemma4_v10", "glm4moe", "gptoss",
    "llama3_1", "olmo3_instruct", "qwen3", "qwen3_5_think",
]  # fmt: skip

PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": "Where"}}}
SCHEMA = {"name": "forecast", "description": "Tells the weather", "parameters": PARAMETERS}
TOOLS = [{"type": "function", "function": SCHEMA}]
FUNCTION = {"name": "forecast", "arguments": {"city": "Tromso"}}
CALLS = [{"id": "a1b2c3d4e", "type": "function", "function": FUNCTION}]


def user(number):
    return {"role": "user", "content": f"Asked{number} of you?"}


def reply(number, thinks=False, calls=False):
    turn = {"role": "assistant", "content": "" if calls else f"Said{number} in reply."}
    if calls:
        turn["tool_calls"] = CALLS
    if thinks:
        keys = ("reasoning_content", "reasoning")
        turn |= dict.fromkeys(keys, f"Pondered{number} at length.")
    return turn


RESULT = {"role": "tool", "name": "forecast", "tool_call_id": "a1b2c3d4e", "content": "Returned1"}
ROWS = {
    "single": [user(1), reply(1)],
    "system": [{"role": "system", "content": "Ordered0 so."}, user(1), reply(1)],
    "multi": [user(1), reply(1), user(2), reply(2), user(3), reply(3)],
    "reasoning": [user(1), reply(1, thinks=True), user(2), reply(2, thinks=True)],
    "tool": [user(1), reply(1, calls=True), RESULT, reply(2)],
    "agent": [user(1), reply(1, True, True), RESULT, reply(2, True), user(2), reply(3, True)],
}
NO_SYSTEM_TURN = {"gemma", "mistral_v3"}

_EMPTY_THOUGHT = r"\s*((<think>)?\s*</think>|<\|channel>thought\s*<channel\|>)?\s*"
_THOUGHT = r"^\s*(<think>|<\|channel>thought)?\s*Pondered\d at length\.\s*(</think>|<channel\|>)\s*"
# Why our labels differ from TRL's: in which families, and what the comparison then leaves out.
DIFFERENCES = {
    "What follows the stop token is never generated.": (".", r"(?<=<\|end\|>)\s*<.*>$|\s+$"),
    "TRL's template drops the reasoning, or hides it while thinking is off. We keep it.": (
        "deepseek_r1|deepseekv3|gemma4|laguna|lfm2_v3|olmo3_think|qwen3_5_nothink",
        _THOUGHT,
    ),
    "The prompt at inference opens the reasoning, so we learn to close it, and not to open it.": (
        "deepseek_r1_distill$|deepseekv3$|nemotron|olmo3_think|qwen3_(5_think|6|8|thinking)",
        r"^(<think>)?\s*</think>\s*",
    ),
    "Laguna's prompt ends before the newline that follows the reasoning.": ("laguna", r"^\n"),
    "TRL gives earlier replies an empty reasoning block, which later prompts would not have.": (
        "qwen3$|qwen3_v2|qwen3_instruct_2507_v2",
        r"^<think>\n\n</think>\n\n",
    ),
    "After a tool's result this prompt has no header, so the model must write it.": (
        "diffusion_gemma",
        r"^<\|turn>model\n",
    ),
    "TRL changes the token that ends OLMo's last reply. Both stop generation.": (
        "olmo3_instruct",
        r"<\|(im_end|endoftext)\|>$",
    ),
}


class Sweep:
    def __init__(self, family, vocabulary=None):
        self.family, self.tokenizer = family, published_tokenizer(family, vocabulary)
        self.chat = Renderer(self.tokenizer)
        self.encoder = EncodingConfig(self.tokenizer, self.chat, 2**14, "error").build_encoder(
            Source(path="rows")
        )

    def check(self):
        for name, turns in ROWS.items():
            if name == "system" and self.family in NO_SYSTEM_TURN:
                continue
            tools = TOOLS if RESULT in turns else None
            self.encoder.counts.clear()
            examples = self.encoder.encode([Row(name, {"messages": turns, "tools": tools})])
            runs = [run for _, example in examples for run in learned_runs(example)]
            places = [index for index, turn in enumerate(turns) if turn["role"] == "assistant"]
            assert len(runs) == len(places), name
            for index in places:
                word = re.search(r"Said\d|Tromso", json.dumps(turns[index]))[0]
                (run,) = (run for run in runs if word in self.tokenizer.decode(run[1]))
                self.check_rules(turns[: index + 1], tools, *run, +self.encoder.counts)
                self.compare_with_trl(turns[: index + 1], tools, run[1])

    def check_rules(self, turns, tools, prompt, learned, counts):
        turn, text = turns[-1], self.tokenizer.decode(learned)
        saved = self.chat.template_for_tools if tools else self.chat.template
        expected = self.tokenizer.apply_chat_template(
            turns[:-1],
            tools,
            chat_template=dated(saved),
            add_generation_prompt=True,
            tokenize=False,
        )
        ours = self.tokenizer.decode(prompt)
        assert expected.startswith(ours)
        # With that warning, the reasoning stands in place of the prompt's empty block.
        assert re.fullmatch(
            _EMPTY_THOUGHT if "thinking_off" in counts else "", expected[len(ours) :]
        )

        assert not re.search("Asked|Ordered|Returned|Tells", text)
        stops = self.tokenizer.convert_tokens_to_ids(self.chat.stop_tokens)
        assert [token in stops for token in learned] == [False] * (len(learned) - 1) + [True]
        assert turn["content"] in text
        assert not counts.keys() & {"lost_text", "lost_calls"}
        if RESULT in turns:
            assert "Returned1" in ours

        reasoning = None if "lost_reasoning" in counts else turn.get("reasoning")
        message = self.chat.parse(Example.of_prompt(prompt), learned)
        answer = message["content"]
        assert message.get("reasoning_content") == reasoning
        assert "Tromso" in answer if "tool_calls" in turn else answer.strip() == turn["content"]

    def compare_with_trl(self, turns, tools, learned):
        path = TRL_TEMPLATES / f"{self.family}_training.jinja"
        if not path.exists():
            return
        template = dated(path.read_text(encoding="utf-8"))
        try:
            marked = self.tokenizer.apply_chat_template(
                turns, tools, chat_template=template, return_assistant_tokens_mask=True
            )
        except (jinja2.TemplateError, TypeError):
            assert self.chat.template_changes(with_tools=True) and tools
            return
        labels = [0 if on else -100 for on in marked["assistant_masks"]]
        theirs = learned_runs((marked["input_ids"], labels))[-1][1]
        ours, theirs = self.tokenizer.decode(learned), self.tokenizer.decode(theirs)
        if "tool_calls" in turns[-1] and "Tromso" not in theirs:
            assert self.chat.template_changes(with_tools=True)  # TRL loses the call. We keep it.
            return
        for families, ignored in DIFFERENCES.values():
            if re.match(families, self.family):
                ours, theirs = re.sub(ignored, "", ours), re.sub(ignored, "", theirs)
        assert ours == theirs


def dated(template):
    first_day = datetime.date(2026, 1, 1)
    return re.sub(r"strftime_now\((.*?)\)", lambda found: first_day.strftime(found[1]), template)


@pytest.mark.parametrize("family", tiny.slow_except(UNLIKE, FAMILIES))
def test_a_published_template_keeps_the_rules_and_matches_trl(family):
    Sweep(family).check()


@pytest.mark.slow
def test_the_rules_hold_on_a_real_bpe_vocabulary():
    vocabulary = AutoTokenizer.from_pretrained("openai-community/gpt2").backend_tokenizer.to_str()
    for family in UNLIKE:
        Sweep(family, vocabulary).check()


@pytest.mark.parametrize("family", ["gemma3", "gemma4_v10", "gptoss"])
def test_a_saved_template_undoes_what_vllm_does_to_a_chat(family):
    """`tests/inference/test_real_vllm.py` does this with vLLM itself, for every family."""
    tokenizer = published_tokenizer(family)
    trained = Renderer(tokenizer, RenderSettings(system="Be brief.")).template_for_tools
    tokenizer.chat_template = trained
    turns = ROWS["agent"][:3]
    expected = Renderer(tokenizer).prompt(Chat(turns, TOOLS)).input_ids.tolist()
    prepare_for_servers(tokenizer)
    saved = tokenizer.chat_template

    theirs = [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in turns]
    theirs[1]["tool_calls"] = [CALLS[0] | {"function": dict(reversed(FUNCTION.items()))}]
    assert (
        tokenizer.apply_chat_template(theirs, TOOLS, add_generation_prompt=True).input_ids
        == expected
    )
    assert Renderer(tokenizer).prompt(Chat(turns, TOOLS)).input_ids.tolist() == expected
    prepare_for_servers(tokenizer)
    assert tokenizer.chat_template == saved


def test_a_picture_stays_a_part_and_a_plain_template_stays_as_it_is():
    tokenizer = published_tokenizer("gemma3")
    turns = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What?"}]}]
    expected = tokenizer.apply_chat_template(turns, tokenize=False)
    prepare_for_servers(tokenizer)
    assert tokenizer.apply_chat_template(turns, tokenize=False) == expected
    prepare_for_servers(plain := tiny.tokenizer())
    assert plain.chat_template == tiny.CHATML

"""Random tool calls, and the tokens that a published template teaches for them."""

import functools

from determined_llm.rendering.example import Example
from determined_llm.rendering.records import Chat
from determined_llm.rendering.renderer import Renderer
from tests.support import tiny
from tests.support.data import TRL_TEMPLATES, learned_runs, published_tokenizer

# One template for each way to write a call.
SYNTAXES = (
    "qwen3", "qwen3_6", "llama3_1", "glm4moe", "gptoss", "gemma4", "lfm2_2_5_v3", "olmo3_instruct",
    "deepseekv3", "deepseekv4_1_flash", "mistral_medium_3_5", "inkling", "muse_spark", "smollm2",
)  # fmt: skip
# These take a turn's content only as a list of parts, so they cannot render our chats at all.
_FOR_PICTURES = ("idefics", "smolvlm", "llava")
_SHIPPED = sorted(path.stem for path in TRL_TEMPLATES.glob("*.jinja"))
_USABLE = [name for name in _SHIPPED if not name.startswith(_FOR_PICTURES)]
ORIGINALS = [name for name in _USABLE if not name.endswith("_training")]
FAMILIES = tiny.slow_except(SYNTAXES[:2], ORIGINALS)
_ONE_CALL = ("llama3_1", "llama3_2", "gptoss")
_EARLY_DEEPSEEK = ("deepseek_r1_distill", "deepseekv3_v3")
_NO_TEXT_BESIDE_CALLS = (*_ONE_CALL, *_EARLY_DEEPSEEK, "muse_glimmer")

QUESTION = {"role": "user", "content": "What now?"}
_PROPERTIES = {
    "city": {"type": "string"},
    "count": {"type": "integer"},
    "exact": {"type": "boolean"},
    "max-price": {"type": "float"},
    "names": {"type": "array", "items": {"type": "string"}},
    "options": {"type": "dict"},
    "unit": {"type": "integer", "nullable": True},
}
_WORDS = (
    "Paris", "17", "true", "None", "é", "日本", "😀", "a,b", "x=1", "{", "}", "[", "]", "(", ")",
    "<b>", ":", '"', "'", "\\", "\\n", "\n", "  ", "\t",
)  # fmt: skip


def tool(name, properties, required=()):
    described = {key: value | {"description": "d"} for key, value in properties.items()}
    parameters = {"type": "object", "properties": described, "required": list(required)}
    function = {"name": name, "description": "d", "parameters": parameters}
    return {"type": "function", "function": function}


TOOLS = [tool(name, _PROPERTIES) for name in ("find", "find_all", "math.hypot", "get-time")]


@functools.cache
def renderer_of(family):
    return Renderer(published_tokenizer(family))


def calling(*calls, content=""):
    """A reply that makes the calls, each of which is a name with its arguments."""
    made = [
        {"id": f"call{n:05}", "type": "function", "function": {"name": name, "arguments": given}}
        for n, (name, given) in enumerate(calls)
    ]
    return {"role": "assistant", "content": content} | ({"tool_calls": made} if made else {})


def functions(message):
    return [call["function"] for call in message.get("tool_calls", [])]


def taught(renderer, turn, tools=TOOLS):
    """The prompt, and the reply's tokens with its stop token, as training has them."""
    (example,) = renderer.supervised(Chat([QUESTION, turn], tools))
    ((prompt, reply),) = learned_runs([array.tolist() for array in example[:2]])
    return Example.of_prompt(prompt), reply


def random_arguments(rng):
    def text():
        return "".join(rng.choices(_WORDS, k=rng.randrange(5)))

    values = {
        "city": text(),
        "count": rng.randrange(-99, 10**6),
        "exact": rng.random() < 0.5,
        "max-price": rng.choice([2.0, -0.25, 1e-07]),
        "names": [text() for _ in range(rng.randrange(3))],
        "options": rng.choice([{}, {"deep": {"list": [1, None, False]}, "the key": text()}]),
        "unit": rng.choice([None, 3]),
    }
    return {key: values[key] for key in rng.sample(sorted(values), rng.randrange(len(values)))}


def most_calls(family):
    """How many calls one reply can hold. DeepSeek's early templates end it after the second."""
    if family.startswith(_ONE_CALL):
        return 1
    return 2 if family.startswith(_EARLY_DEEPSEEK) else 3


def random_reply(rng, family):
    """A reply with any of reasoning, text and calls that the family's template can write."""
    names = [each["function"]["name"] for each in TOOLS]
    count = rng.randint(0, most_calls(family))
    calls = [(rng.choice(names), random_arguments(rng)) for _ in range(count)]
    texts = ["I will look.", "f(x), g(y)\n\n{1}"]
    if calls:
        texts = [""] if family.startswith(_NO_TEXT_BESIDE_CALLS) else [*texts, "", ""]
    turn = calling(*calls, content=rng.choice(texts))
    if renderer_of(family).reasoning_tags and rng.random() < 0.5:
        turn["reasoning_content"] = rng.choice(["Hm.", 'Use find(city="a")?\nYes.'])
    return turn

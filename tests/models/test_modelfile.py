"""The Modelfile of a GGUF export: as text, and in Ollama if that is on the PATH."""

import pytest
from tokenizers import processors

from benchmarks import llama_cpp
from determined_llm.data.reading.prompts import SavedPrompt
from determined_llm.models import modelfile
from determined_llm.rendering.records import Chat
from determined_llm.rendering.renderer import Renderer, RenderSettings
from determined_llm.rendering.templates import Template
from tests.support import tiny
from tests.support.data import TRL_TEMPLATES
from tests.support.ollama import running_ollama

AWKWARD = 'Say """\n{{ .Prompt }} \\n in\u00a0café 🙂\r\nPARAMETER stop "'
FAMILIES = ["smollm2", "llama3_1", "qwen2_5", "qwen3", "gemma", "gemma3", "phi3", "deepseekv3"]
ROLES = {"s": "system", "u": "user", "a": "assistant"}


def tokenizer_of(family, system=None, adds_bos=False):
    """It is as training saves it. The family `base` has no template of its own."""
    own = None if family == "base" else (TRL_TEMPLATES / f"{family}.jinja").read_text()
    tokenizer = tiny.tokenizer(own, adds_bos)
    tokenizer.chat_template = Renderer(tokenizer, RenderSettings(system=system)).template
    SavedPrompt(system).store_in(tokenizer)
    return tokenizer


def conversations(family):
    for order in ("u", "uauau") if family == "gemma" else ("u", "su", "uauau", "suau"):
        yield [
            {"role": ROLES[letter], "content": f"\n grass {index} {{{{ é }}}}\t\n"}
            for index, letter in enumerate(order)
        ]


def prompt_of(tokenizer, turns):
    return tokenizer.decode(Renderer(tokenizer).prompt(Chat(turns)).input_ids.tolist())


def written(folder, tokenizer):
    modelfile.write_modelfile(folder, "model.gguf", tokenizer)
    return (folder / "Modelfile").read_text() if (folder / "Modelfile").exists() else None


@pytest.mark.parametrize("family", ["base", *FAMILIES])
def test_the_joints_give_the_prompt_of_infer(family):
    tokenizer = tokenizer_of(family)
    joints = modelfile.find_joints(tokenizer, Template(tokenizer))
    for turns in conversations(family):
        roles, contents = [t["role"] for t in turns], [t["content"] for t in turns]
        assert joints.join(roles, contents) == prompt_of(tokenizer, turns)


def test_it_has_the_saved_system_prompt_and_the_end_of_a_reply(tmp_path):
    text = written(tmp_path, tokenizer_of("smollm2", "Be brief."))
    assert r'"<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\n"' in text
    assert text.startswith("FROM ./model.gguf\n") and '\nPARAMETER stop "<|im_end|>"\n' in text


def test_a_system_prompt_cannot_end_the_template(tmp_path):
    text = written(tmp_path, tokenizer_of("base", AWKWARD))
    assert text.count('"""') == 2 and text.count("\nPARAMETER stop") == 1
    assert text.isascii() and text.replace("\n", "").isprintable()


@pytest.mark.parametrize("adds_bos", [False, True])
def test_the_bos_token_comes_once(tmp_path, adds_bos):
    text = written(tmp_path, tokenizer_of("llama3_1", adds_bos=adds_bos))
    assert ('"<s>' in text) != adds_bos


def test_a_model_without_a_template_continues_the_text(tmp_path):
    assert "\nTEMPLATE {{ .Prompt }}\n" in written(tmp_path, tiny.tokenizer(None))


@pytest.mark.parametrize(
    "content",
    [
        "{{ m.content | lower }}",
        "{{ m.content | tojson }}",
        "{{ loop.index }}. {{ m.content }}",
        "{{ m.content }}{{ m.content if m.role == 'user' }}",
        "{{ m.content.lstrip() }}",
        "{{ m.content if m.role != 'system' or loop.length < 3 }}",
    ],
)
def test_a_template_that_does_more_gets_no_modelfile(tmp_path, monkeypatch, content):
    warnings = []
    monkeypatch.setattr(
        modelfile.log, "warning", lambda text, *parts: warnings.append(text % parts)
    )
    tokenizer = tiny.tokenizer(tiny.CHATML.replace("{{ m.content }}", content))
    assert written(tmp_path, tokenizer) is None
    assert len(warnings) == 1 and "no Modelfile" in warnings[0] and "chat template" in warnings[0]


def test_a_tokenizer_that_ends_every_text_gets_no_modelfile(tmp_path):
    tokenizer = tiny.tokenizer()
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        "$A </s>", special_tokens=[("</s>", 1)]
    )
    assert written(tmp_path, tokenizer) is None


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    """It yields a function that creates a model from a tokenizer, and returns one to ask it."""
    with running_ollama(tmp_path_factory.mktemp("ollama")) as server:

        def create(folder, tokenizer):
            llama_cpp.write_gguf(tiny.model(), tokenizer, folder / "model.gguf")
            assert written(folder, tokenizer)
            server.create(folder)

            def ask(turns):
                reply = server.ask("chat", folder, messages=turns, _debug_render_only=True)
                return reply.get("error") or reply["_debug_info"]["rendered_template"]

            return ask

        yield create


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "system"),
    [("base", None), pytest.param("base", AWKWARD, id="awkward"), *((f, None) for f in FAMILIES)],
)
def test_ollama_renders_the_prompt_of_infer(tmp_path, ollama, family, system):
    tokenizer = tokenizer_of(family, system)
    ask = ollama(tmp_path, tokenizer)
    for turns in conversations(family):
        assert ask(turns) == prompt_of(tokenizer, turns)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3", "llama3_2"])
def test_ollama_with_saved_switches_a_system_prompt_and_a_date(tmp_path, ollama, family):
    tokenizer = tokenizer_of(family, "Be brief.")
    switches = {"enable_thinking": False} if family == "qwen3" else None
    renderer = Renderer(tokenizer, RenderSettings(template_arguments=switches))
    tokenizer.chat_template = renderer.template
    ask = ollama(tmp_path, tokenizer)
    for turns in conversations(family):
        assert ask(turns) == prompt_of(tokenizer, turns)


@pytest.mark.slow
def test_ollama_with_turns_that_the_template_refuses(tmp_path, ollama):
    ask = ollama(tmp_path, tokenizer_of("gemma"))
    system, question, reply = ({"role": role, "content": "grass"} for role in ROLES.values())
    assert "takes no turns in this order" in ask([system, question])
    assert ask([reply, question]) == ask([question])
    assert ask([question, reply]) == ask([question]) + "grass"

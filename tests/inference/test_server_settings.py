"""Settings on stand-in servers. `test_real_servers.py` has llama.cpp and Ollama themselves."""

import contextlib
import json
import random

import pytest

from determined_llm.config.inference import Generation
from determined_llm.inference import engines
from determined_llm.inference.engines import mending
from determined_llm.inference.requests import (
    Answer,
    Request,
    Sample,
    ServerReply,
    assistant_message,
)
from determined_llm.rendering.records import Chat
from determined_llm.utils.errors import Outage, UserError
from tests.inference.test_server import reply, served_model
from tests.runtime.servers import serving

CHAT = Chat([{"role": "user", "content": "hi"}])
BEYOND_OPENAI = {
    "top_k": {"top_k": 5, "temperature": 1},
    "min_p": {"min_p": 0, "temperature": 1},
    "repetition_penalty": {"repetition_penalty": 1.2},
    "template_arguments": {"template_arguments": {"enable_thinking": False}},
}


def answer(respond, *identify, **generation):
    """Return the answer of a server whose `respond` takes a request's JSON."""
    with serving(lambda request: respond(json.loads(request.body)), *identify) as url:
        model = served_model(name="server", url=f"{url}/v1", retries=0)
        with contextlib.closing(engines.open_engine(model)) as engine:
            return engines.answer_all(engine, [Request(0, CHAT, Generation(**generation))])[0]


def applying_all(body):
    """Answer with a text and a prompt length that depend on the settings, as a model's do."""
    is_greedy = not body["temperature"] or 1 in (body.get("top_k"), body.get("min_p"))
    text = f"{body.get('repetition_penalty')} {is_greedy or body['seed']}"
    thinks = body.get("chat_template_kwargs", {}).get("enable_thinking", True)
    return reply(text, usage={"prompt_tokens": 5 if thinks else 9}, sent=body)


def within_openai(body):
    known = ("model", "messages", "max_tokens", "temperature", "top_p", "seed", "stream")
    return {key: value for key, value in body.items() if key in known}


def rejecting_others(body):
    if body != within_openai(body):
        return 400, {"error": {"message": "Unrecognized request argument supplied"}}
    return applying_all(body)


@pytest.mark.parametrize("key", BEYOND_OPENAI)
def test_an_unknown_server_applies_a_setting_or_is_refused(key):
    generation = BEYOND_OPENAI[key]
    sent = answer(applying_all, **generation).server_reply.body["sent"]
    assert sent["chat_template_kwargs" if key == "template_arguments" else key] == generation[key]
    for respond in (rejecting_others, lambda body: applying_all(within_openai(body))):
        with pytest.raises(UserError, match=rf"generation\.{key}"):
            answer(respond, **generation)


def test_openai_gets_one_request_with_only_its_own_keys():
    sent = []
    given = answer(lambda body: sent.append(body) or rejecting_others(body), temperature=1)
    assert given.error is None and len(sent) == 1


@pytest.mark.parametrize("owner", ["vllm", "sglang"])
def test_a_models_own_sampling_defaults_are_switched_off(owner):
    def identify(request):
        return 200, {"data": [{"id": "served", "owned_by": owner}]}

    sent = answer(applying_all, identify, temperature=1, min_p=0.1).server_reply.body["sent"]
    assert sent.items() >= {"top_k": -1, "top_p": 1, "min_p": 0.1, "repetition_penalty": 1}.items()
    with pytest.raises(UserError, match=r"template_arguments\.unread"):
        answer(applying_all, identify, template_arguments={"unread": "a"})


def test_a_server_that_is_still_loading_is_not_taken_for_an_unknown_one():
    with pytest.raises(Outage, match="said 503"):
        answer(applying_all, lambda request: (503, {}))


def test_a_gateway_is_known_by_the_jobs_own_model():
    def listing(**owners):
        models = [{"id": name, "owned_by": owner} for name, owner in owners.items()]
        return lambda request: (200, {"data": models})

    assert answer(rejecting_others, listing(other="vllm", served="openai")).error is None
    served = answer(applying_all, listing(other="openai", served="vllm"), temperature=1)
    assert served.server_reply.body["sent"]["top_k"] == -1


def test_a_proxy_may_fail_outside_its_api():
    def identify(request):
        is_listing = request.path == "/v1/models"
        return (200, {"data": [{"id": "served"}]}) if is_listing else (502, {})

    assert answer(applying_all, identify).error is None


def as_ollama(version):
    return lambda request: (200, {"version": version, "data": [{"id": "served:latest"}]})


def test_a_call_that_ollama_cannot_parse_fails_only_its_row():
    def respond(body):
        if "options" not in body:
            return 200, {"modelfile": ""}
        return 500, {"error": "error parsing tool call: raw='{', err=unexpected end of JSON input"}

    assert "error parsing tool call" in answer(respond, as_ollama("0.24.0")).error


def test_an_ollama_that_always_truncates_is_refused():
    with pytest.raises(UserError, match=r"Ollama 0\.9\.1 silently truncates"):
        answer(lambda body: (200, {"modelfile": ""}), as_ollama("0.9.1"))


def test_ollama_keeps_its_own_stop_texts_and_an_answer_that_it_gave_up_is_an_error():
    stops = []

    def respond(body):
        if "options" not in body:
            return 200, {"modelfile": "", "parameters": 'stop   "<|end|>"\nstop   "\\n\\"é"'}
        stops.extend(body["options"]["stop"])
        return 200, {"message": {"content": "a a a"}, "done": False}

    given = answer(respond, as_ollama("0.24.0"), stop=["Done"])
    assert "gave up" in given.error and stops == ["<|end|>", '\n"é', "Done"]


def test_a_stop_text_inside_the_reasoning_does_not_end_the_answer():
    def respond(body):
        whole = "<think>One. Two.</think>Blue. More."
        return reply(whole.partition(".")[0] if body.get("stop") else whole)

    given = answer(respond, stop=["."]).first
    assert (given.reasoning, given.text) == ("One. Two.", "Blue")


def test_a_row_without_the_forced_tool_is_an_error_and_is_not_sent():
    sent = []
    given = answer(sent.append, tool_choice="required")
    assert "offers no tools" in given.error and sent == []


def test_logprobs_for_only_some_samples_are_an_error():
    scored = {"message": {"content": "a"}, "logprobs": {"content": [{"logprob": -1}]}}
    choices = [{"message": {"content": ""}}, scored]
    given = answer(lambda body: (200, {"choices": choices}), n=2, temperature=1, logprobs=True)
    assert "no log-probability" in given.error


def test_a_truncated_answer_must_begin_as_json_does():
    def error_for(text):
        choice = {"message": {"content": text}, "finish_reason": "length"}
        return answer(
            lambda body: (200, {"choices": [choice]}), json_schema={"type": "array"}
        ).error

    assert "does not follow the schema" in error_for("the lamp is")
    assert error_for('```json\n[{"a": [tr') is None


@pytest.mark.parametrize("seed", range(3))
def test_a_reply_is_cut_as_if_it_had_been_stopped_token_by_token(seed):
    rng = random.Random(seed)

    def word():
        return "".join(rng.choices("abé", k=rng.randint(1, 3)))

    for _ in range(200):
        thought = ["<think>", word(), "</think>"]
        said = [word() for _ in range(6)]
        stops = [word(), word()]
        listed = [{"bytes": list(token.encode()), "logprob": -1} for token in thought + said]
        body = {"choices": [{"logprobs": {"content": listed}}]}
        sample = Sample(assistant_message("".join(said), thought[1]), "length", logprob=-9)
        request = Request(0, CHAT, Generation(stop=stops, logprobs=True))
        whole = Answer(request, [sample], completion_tokens=9, server_reply=ServerReply(200, body))
        given = mending.stopping_in_content(
            request, lambda _, whole=whole: whole, omits_stop_logprobs=True
        )

        for count in range(1, len(said) + 1):
            text = "".join(said[:count])
            starts = [text.find(stop) for stop in stops if stop in text]
            if starts:
                break
        assert given.first.text == text[: min(starts, default=None)]
        assert given.first.finish_reason == ("stop" if starts else "length")
        assert given.completion_tokens == -given.first.logprob == len(thought) + count

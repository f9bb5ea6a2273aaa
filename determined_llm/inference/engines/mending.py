"""Gets the local engine's result for `n` and `stop` from servers that treat them otherwise.

Each function takes `ask`, which sends one request and returns its answer.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable
from typing import Any

from determined_llm.inference.requests import Answer, Request, Sample, ServerReply
from determined_llm.rendering.records import Chat

Ask = Callable[[Request], Answer]

# The seeds of consecutive rows are consecutive, so those of one row's samples must lie far apart.
_SEED_STRIDE = 1_327_217_885


def sample_by_sample(request: Request, ask: Ask) -> Answer:
    """Answer a request for `n` samples with `n` requests. It fails if any of them does."""
    if request.settings.n == 1:
        return ask(request)
    settings = request.settings.model_copy(update={"n": 1})
    body = {key: value for key, value in request.body.items() if key not in ("n", "seed")}
    samples = []
    choices = []
    tokens = 0
    for index in range(request.settings.n):
        seed = (request.row_seed + index * _SEED_STRIDE) % 2**31
        answer = ask(dataclasses.replace(request, settings=settings, body=body, seed=seed))
        if answer.error:
            return answer
        samples.append(answer.first)
        choices.append(_reply_in(answer)["choices"][0] | {"index": index})
        tokens += answer.completion_tokens
    usage = {
        "prompt_tokens": answer.prompt_tokens,
        "completion_tokens": tokens,
        "total_tokens": answer.prompt_tokens + tokens,
    }
    reply = ServerReply(200, _reply_in(answer) | {"choices": choices, "usage": usage})
    return dataclasses.replace(
        answer, samples=samples, completion_tokens=tokens, server_reply=reply
    )


def stopping_in_content(request: Request, ask: Ask, *, omits_stop_logprobs: bool) -> Answer:
    """Answer a request so that its stop texts act on the answer alone, and not on the reasoning.

    The server's own stopping saves time, so it is tried first, unless it would lose
    log-probabilities. If it ends a reply before the answer has begun, the request is sent again
    without stop texts, and the reply is cut here.
    """
    settings = request.settings
    if not settings.stop or request.body:
        return ask(request)
    if not (settings.logprobs and omits_stop_logprobs):
        answer = ask(request)
        may_reason = isinstance(request.prompt, Chat)
        if not may_reason or not any(map(_ended_before_its_answer, answer.samples)):
            return answer

    answer = ask(dataclasses.replace(request, settings=settings.model_copy(update={"stop": []})))
    if answer.error:
        return answer
    for sample, choice in zip(answer.samples, _reply_in(answer)["choices"], strict=True):
        stop_ends = [
            sample.text.find(stop) + len(stop) for stop in settings.stop if stop in sample.text
        ]
        if not stop_ends:
            continue
        seen = sample.text[: min(stop_ends)]
        if settings.logprobs:
            listed = choice["logprobs"]["content"] or []
            found = _tokens_that_write(listed, sample.text, seen)
            if found is None:
                problem = "the server's log-probabilities do not spell its answer. Remove `stop`."
                return Answer(request, error=f"{request.where}: {problem}")
            kept, seen = found
            sample.logprob = math.fsum(token["logprob"] for token in listed[:kept])
            answer.completion_tokens -= len(listed) - kept
        _cut(sample, settings.stop, seen)
    return answer


def _reply_in(answer: Answer) -> dict[str, Any]:
    assert answer.server_reply is not None
    return answer.server_reply.body


def _ended_before_its_answer(sample: Sample) -> bool:
    return sample.finish_reason == "stop" and not sample.text and not sample.tool_calls


def _cut(sample: Sample, stops: list[str], seen: str) -> None:
    """End the sample as if generation had stopped when its text was `seen`."""
    sample.message["content"] = seen[: min(seen.find(stop) for stop in stops if stop in seen)]
    sample.message.pop("tool_calls", None)  # A reply's calls follow its text.
    sample.finish_reason = "stop"


def _tokens_that_write(
    listed: list[dict[str, Any]], text: str, beginning: str
) -> tuple[int, str] | None:
    """Return how many of a reply's tokens write `beginning`, and all that they write of `text`.

    The tokens of any reasoning come first. The result is None if the tokens do not hold the text.
    """
    pieces = [bytes(token.get("bytes") or b"") for token in listed]
    start = b"".join(pieces).rfind(text.encode())
    if start < 0:
        return None
    needed = start + len(beginning.encode())
    lengths = itertools.accumulate(map(len, pieces))
    count = 1 + sum(length < needed for length in lengths)
    written = b"".join(pieces[:count])[start:]
    return count, written.decode(errors="ignore")

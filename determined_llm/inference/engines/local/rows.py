"""The state of a request while the local engine works on it.

A row is one sequence in the engine's batch. A request normally has one row for each sample that it
asks for. A request with `choices` instead picks the likeliest of a fixed list of answers. Those are
packed into tries (`Tree`), and the request has one row for each tree.
"""

import dataclasses
import math
from typing import TYPE_CHECKING

import numpy as np

from determined_llm.inference.engines.local.choices import Tree
from determined_llm.inference.engines.local.kv_cache import Context
from determined_llm.inference.engines.local.sampling import Draw, random_key
from determined_llm.inference.requests import (
    NOT_FINITE,
    Answer,
    Request,
    Sample,
    assistant_message,
)
from determined_llm.inference.samples import sample_of
from determined_llm.rendering.example import Example
from determined_llm.rendering.messages import Message
from determined_llm.rendering.renderer import TextRenderer
from determined_llm.utils.errors import first_line

if TYPE_CHECKING:
    from llguidance import LLMatcher


class OpenRequest:
    """A request that has been tokenized and is not answered yet, with its rows.

    `renderer` parses generated tokens into a message. A reply ends at any of `model_end_tokens`,
    or at any of the renderer's end tokens.
    """

    def __init__(
        self, request: Request, prompt: Example, renderer: TextRenderer, model_end_tokens: set[int]
    ) -> None:
        self.request = request
        self.prompt = prompt
        self.prompt_length = len(prompt.input_ids)
        self.renderer = renderer
        self.end_tokens = model_end_tokens | renderer.end_tokens(request.settings.stop)
        self.rows: list[BatchRow] = []
        self.has_failed = False

    def add_sample_rows(self, position_limit: int, matcher: "LLMatcher | None") -> None:
        """Add a row for each sample, limited to `position_limit` tokens including the prompt.

        If the answer must follow a grammar, `matcher` is its matcher in the initial state, and
        each row gets a copy.
        """
        settings = self.request.settings
        max_length = min(self.prompt_length + settings.max_new_tokens, position_limit)
        for sample in range(settings.n):
            row = BatchRow(
                self.prompt.input_ids.tolist(), max_length, prompt=self.prompt, owner=self
            )
            row.random_key = random_key(self.request.row_seed, sample)
            if settings.repetition_penalty != 1:
                row.penalized = np.unique(row.tokens)
            if matcher:
                row.matcher = matcher.deep_copy()
            self.rows.append(row)

    def add_tree_rows(self, trees: list[Tree]) -> None:
        """Add a row for each tree of choices, which holds the prompt and then the tree's tokens."""
        for tree in trees:
            tokens = self.prompt.input_ids.tolist() + tree.tokens
            self.rows.append(BatchRow(tokens, len(tokens), tree, prompt=self.prompt, owner=self))

    def fail(self, problem: str) -> Answer | None:
        """Mark the request as failed and return its error answer, or None if it already failed."""
        if self.has_failed:
            return None
        self.has_failed = True
        return Answer(self.request, error=f"{self.request.where}: {problem}")

    def take_answer(self) -> Answer | None:
        """Return the answer if all rows have ended without an error, and otherwise None.

        The answer is returned only once. Later calls return None.
        """
        rows = self.rows
        if self.has_failed or not rows or not all(row.has_ended for row in rows):
            return None
        # Break the reference cycle with the rows, so that their memory is freed at once.
        self.rows = []
        if rows[0].tree:
            return self._likeliest_choice(np.concatenate([row.choice_logprobs for row in rows]))
        return Answer(
            self.request,
            [row.sample for row in rows if row.sample],
            prompt_tokens=self.prompt_length,
            completion_tokens=sum(len(row.tokens) - self.prompt_length for row in rows),
        )

    def _likeliest_choice(self, logprobs: np.ndarray) -> Answer:
        choices = self.request.choices
        best = int(logprobs.argmax())
        if not np.isfinite(logprobs[best]):
            return Answer(self.request, error=f"{self.request.where}: {NOT_FINITE}")
        shares = np.exp(logprobs - np.logaddexp.reduce(logprobs)).tolist()
        tokens = self.renderer.choice_tokens(choices)[best]
        sample = Sample(
            assistant_message(choices[best]),
            tokens=tokens,
            logprob=float(logprobs[best]) if self.request.settings.logprobs else None,
            probabilities=dict(zip(choices, shares, strict=True)),
        )
        return Answer(
            self.request, [sample], prompt_tokens=self.prompt_length, completion_tokens=len(tokens)
        )


@dataclasses.dataclass(eq=False, kw_only=True)
class BatchRow(Context):
    """One sequence in the batch: its tokens and cache state, and how it is sampled."""

    owner: OpenRequest
    random_key: int = 0
    """The key that seeds the row's random numbers."""
    penalized: np.ndarray | None = None
    """The tokens so far, if a repetition penalty applies to them."""
    matcher: "LLMatcher | None" = None
    """The grammar matcher that says which tokens may come next, if a grammar applies."""
    logprobs: list[float] = dataclasses.field(default_factory=list)
    """The log-probability of each generated token, if the request asks for them."""
    entropy: float = 0.0
    sample: Sample | None = None
    """The reply, once a row that samples has ended."""
    choice_logprobs: list[float] = dataclasses.field(default_factory=list)
    """The log-probability of each choice, once a row with a tree has been scored."""
    problem: str | None = None
    """The error message, if the row has failed."""

    @property
    def has_ended(self) -> bool:
        """Return whether the row has its result."""
        return self.sample is not None or bool(self.choice_logprobs)

    def draw(self) -> Draw:
        """Return what decides the row's next token, apart from the logits."""
        allowed = self.matcher.compute_bitmask() if self.matcher else None
        step = len(self.tokens) - self.owner.prompt_length
        return Draw(self.owner.request.settings, self.random_key, step, self.penalized, allowed)

    def advance(self, token: int, logprob: float) -> None:
        """Append a sampled token, and set `sample` if the reply ends, or `problem` if it fails."""
        self.tokens.append(token)
        self.logprobs.append(logprob)
        if self.penalized is not None:
            self.penalized = np.append(self.penalized, token)
        if self.matcher:
            self.matcher.consume_token(token)
            if self.matcher.is_error():
                reason = first_line(ValueError(self.matcher.get_error()))
                self.problem = f"the schema cannot be followed: {reason:.200}"
                return
        is_end_token = token in self.owner.end_tokens
        if is_end_token or self._has_stop_text():
            self.sample = self._as_sample("stop", has_end_token=is_end_token)
        elif len(self.tokens) >= self.max_length:
            self.sample = self._as_sample("length", has_end_token=False)
        elif listener := self.owner.request.listener:
            so_far = self._read_so_far()
            listener(so_far.get("reasoning_content"), so_far["content"])

    def replay(self, tokens: list[int], logprobs: list[float], finish_reason: str) -> None:
        """Set `sample` from tokens that a server generated, as if they had been sampled here.

        Tokens after the reply's end are dropped. `finish_reason` is the server's, which counts if
        the tokens run out first.
        """
        for token, logprob in zip(tokens, logprobs, strict=True):
            self.advance(token, logprob)
            if self.sample:
                return
        self.sample = self._as_sample(finish_reason, has_end_token=False)

    def _as_sample(self, finish_reason: str, *, has_end_token: bool) -> Sample:
        settings = self.owner.request.settings
        new = self.tokens[self.owner.prompt_length :]
        reply = self.owner.renderer.read(
            self.owner.prompt,
            new[:-1] if has_end_token else new,
            self.owner.request.offered_tools if settings.allows_calls else None,
            finished=has_end_token,
        )
        text = reply.message["content"]
        stop_offsets = [text.find(stop) for stop in settings.stop if stop in text]
        if stop_offsets:
            reply.message["content"] = text[: min(stop_offsets)]
        sample = sample_of(reply, finish_reason, self.tokens)
        sample.tokens = new
        sample.entropy = self.entropy
        if settings.logprobs:
            texts = self.owner.renderer.tokenizer.batch_decode([[token] for token in new])
            sample.token_logprobs = list(zip(texts, self.logprobs, strict=True))
            sample.logprob = math.fsum(self.logprobs)
        return sample

    def _has_stop_text(self) -> bool:
        """Return whether the newest token has completed one of the texts in `settings.stop`."""
        stops = self.owner.request.settings.stop
        if not stops:
            return False
        # First decode only the last few tokens, which is cheap. A token holds at least one byte, so
        # a new stop text must lie within them.
        most_bytes = max(len(stop.encode()) for stop in stops)
        new = self.tokens[self.owner.prompt_length :]
        tail = self.owner.renderer.decode(new[-most_bytes - 1 :])
        if not any(stop in tail for stop in stops):
            return False
        # Confirm the match in the reply's content. A stop text inside the reasoning is ignored.
        text = self._read_so_far()["content"]
        return any(stop in text for stop in stops)

    def _read_so_far(self) -> Message:
        """Return the unfinished reply as a message, with any tool calls still in its content."""
        owner = self.owner
        said = self.tokens[owner.prompt_length :]
        return owner.renderer.parse(owner.prompt, said, finished=False)

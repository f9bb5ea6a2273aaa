"""The tokenizer's side of the local engine: requests to tokens, and tokens to answers."""

import functools
import json

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from determined_llm.inference.requests import Request
from determined_llm.models.configs import position_limit
from determined_llm.rendering.chat import ChatFormat, check_characters
from determined_llm.rendering.records import Chat
from determined_llm.utils.errors import UserError


class Codec:
    def __init__(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> None:
        self.tokenizer = tokenizer
        self.limit = position_limit(model.config) or 2**31
        self.vocabulary = model.config.get_text_config().vocab_size
        stops = model.generation_config.eos_token_id
        stops = tokenizer.eos_token_id if stops is None else stops
        self._end_tokens = {stops} if isinstance(stops, int) else set(stops)
        self._special = tokenizer.get_added_vocab()
        self._chats: dict[str, ChatFormat] = {}
        self.choice_tokens = functools.cache(self._choice_tokens)

    def chat_for(self, request: Request) -> ChatFormat | None:
        settings = request.settings.template_arguments, request.settings.special_tokens
        if not request.wants_reply and not any(settings):
            return None
        key = json.dumps(settings, sort_keys=True)
        if key not in self._chats:
            self._chats[key] = ChatFormat(self.tokenizer, None, *settings, section="generation")
        return self._chats[key] if request.wants_reply else None

    def prompt_tokens(self, request: Request, chat: ChatFormat | None) -> list[int]:
        prompt, where = request.prompt, request.where
        if isinstance(prompt, list):
            tokens = list(prompt)
        elif isinstance(prompt, Chat):
            assert chat is not None
            tokens = chat.encode_prompt(prompt, where)
        else:
            check_characters(prompt, where)
            tokens = list(self.tokenizer(prompt, verbose=False)["input_ids"])
        if not tokens:
            raise UserError(f"{where}: the prompt is empty.")
        if not 0 <= min(tokens) <= max(tokens) < self.vocabulary:
            raise UserError(f"{where}: the prompt holds a token that the model does not have.")
        return tokens + (
            chat.answer_opening if chat and request.settings.json_schema is not None else []
        )

    def check_length(self, request: Request, prompt: list[int], least_new: int) -> None:
        if len(prompt) + least_new > self.limit:
            raise UserError(
                f"{request.where}: the prompt has {len(prompt):,} tokens, and the model has "
                f"{self.limit:,} positions. Shorten it."
            )

    def _choice_tokens(self, choices: tuple[str, ...], chat: ChatFormat | None) -> list[list[int]]:
        """As a whole reply, with its end. After plain text, as they are written."""
        plain = functools.partial(self.tokenizer.encode, add_special_tokens=False)
        tokens = [chat.encode_reply(choice) if chat else plain(choice) for choice in choices]
        if len(set(map(tuple, filter(None, tokens)))) < len(choices):
            raise UserError(
                "hyperparameters.generation.choices: the model cannot tell two of them apart. "
                "Remove one."
            )
        return tokens

    def end_tokens(self, stops: list[str], chat: ChatFormat | None) -> set[int]:
        texts = [*stops, *(chat.stop_tokens if chat else ())]
        return self._end_tokens | {self._special[text] for text in texts if text in self._special}

    def read(
        self, prompt: list[int], said: list[int], chat: ChatFormat | None, finished: bool
    ) -> tuple[str | None, str]:
        """Return the reasoning and the answer."""
        if chat:
            return chat.reply_format.read(prompt, said, finished)
        # Some tokenizers drop the space before a text's first word, which a continuation needs.
        opening, text = self.text(prompt[-4:]), self.text(prompt[-4:] + said)
        return None, text.removeprefix(opening) if text.startswith(opening) else self.text(said)

    def text(self, tokens: list[int]) -> str:
        return str(self.tokenizer.decode(tokens, skip_special_tokens=True))

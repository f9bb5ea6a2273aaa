"""The renderer under its earlier names."""

# isort: skip_file
# OLD: remove this file. Use `ModelSpec.renderer`.

from collections.abc import Mapping

from transformers import PreTrainedTokenizerBase

from determined_llm.rendering.messages import check_characters as check_characters  # MOVED
from determined_llm.rendering.records import Chat
from determined_llm.rendering.renderer import Renderer, RenderSettings


class ChatFormat(Renderer):  # OLD: remove
    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        given: str | None,
        arguments: Mapping[str, object] | None = None,
        special_tokens: str | None = None,
        section: str = "data",
        system: str | None = None,
    ) -> None:
        super().__init__(
            tokenizer, RenderSettings(given, arguments, special_tokens, system, section)
        )
        self.reply_format = self._reply_format
        self.quoter = self._quoter

    def encode_prompt(self, chat: Chat, where: str) -> list[int]:
        return self.encode_whole(chat, where, to_reply=True)

    def encode_whole(self, chat: Chat, where: str, to_reply: bool = False) -> list[int]:
        return self._encode_chat(self._writer.write(chat, where, to_reply=to_reply))

    def encode_reply(self, answer: str) -> list[int]:
        return self.answer_tokens(answer)

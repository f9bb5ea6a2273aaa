"""Converts chats to tokens, and generated tokens back to messages.

Training, inference, rewards and perplexity all ask `ModelSpec.renderer` for a `Renderer`, so they
give a model the same prompt for the same chat. Other packages need only these modules:

- `renderer`: `Renderer` for chats, `TextRenderer` for plain text, and their settings.
- `messages`, `records` and `example`: a turn, a chat, and a sequence of tokens with its labels.
- `pictures` and `processor`: a reference to a picture, and the model's own processor for it.
- `serving`: what a saved template needs, so that a server renders the same prompts.

The rest is how a renderer works:

- `templates` chooses the Jinja chat template and writes the job's settings into it.
- `replies` finds out how that template writes a reply, and reads generated replies back.
- `conversations` writes a chat as text, and marks the parts that are learned.
- `call_syntax` finds out how it writes tool calls, and `calls` reads them back, with the help of
  `call_patterns`, `call_values` and `tool_schemas`.
- `special_tokens` escapes special tokens in prompts, so that user text cannot forge a turn.
- `picture_templates` lets a template take pictures, and `placeholders` gives them their tokens.
- `tokenizing` turns the marked text into tokens and labels, many texts at a time.
"""

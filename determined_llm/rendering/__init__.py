"""The one way from a chat to tokens and back.

Training, inference, rewards and perplexity all ask `ModelSpec.renderer` for a `Renderer`, so they
give a model the same prompt for the same chat. Other packages need only these modules:

- `renderer`: `Renderer` for chats, `TextRenderer` for plain text, and their settings.
- `messages`, `records` and `example`: a turn, a chat, and a sequence of tokens with its labels.

The rest is how a renderer works:

- `templates` chooses the Jinja chat template and writes the job's settings into it.
- `replies` finds out how that template writes a reply, and reads generated replies back.
- `conversations` writes a chat as text, and marks the parts that are learned.
- `special_tokens` keeps a prompt from forging a turn by spelling a special token.
- `tokenizing` turns the marked text into tokens and labels, many texts at a time.
"""

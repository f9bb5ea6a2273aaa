"""Makes tokenizers, for the task `tokenizer` and the commands of `detllm tokenizer`.

`training` learns a new vocabulary from a job's text. `merging` adds one tokenizer's tokens to
another, so that a model can learn a new writing system and keep its existing token ids.
"""

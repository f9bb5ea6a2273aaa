"""Prepares data in this process, as a job would."""

import importlib.util
import itertools
import re
from pathlib import Path

import tokenizers
from transformers import PreTrainedTokenizerFast

from determined_llm.config.job import Job
from determined_llm.config.tasks import TASKS
from determined_llm.data.tokens.encoding import EncodingConfig
from determined_llm.data.tokens.prepared import prepare
from determined_llm.rendering.renderer import Renderer, RenderSettings

TRL_TEMPLATES = Path(importlib.util.find_spec("trl").origin).with_name("chat_templates")
_CONTROL = re.compile(
    r"<[|｜][^<>\s]+>|<\w+\|>|<\w+_of_\w+>|\[/?[A-Z_]{4,}\]|</?assistant>|</s>"  # noqa: RUF001
)


def published_tokenizer(family, vocabulary=None):
    """A template that TRL ships, with its markers as tokens, on bytes or on a real vocabulary."""
    template = (TRL_TEMPLATES / f"{family}.jinja").read_text(encoding="utf-8")
    if vocabulary:
        backend = tokenizers.Tokenizer.from_str(vocabulary)
    else:
        alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
        model = tokenizers.models.BPE(dict(zip(alphabet, itertools.count())), [])
        backend = tokenizers.Tokenizer(model)
        backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(sorted(set(_CONTROL.findall(template))))
    backend.add_tokens([tag for tag in ("<think>", "</think>") if tag in template])
    eos = "<|im_end|>" if family.startswith("qwen") else "<|endoftext|>"
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<|begin|>", eos_token=eos, chat_template=template
    )


def prepared(tokenizer, train, task="sft", max_length=2048, **settings):
    train = train if isinstance(train, dict) else str(train)
    given = {"train": train, "validation": False} | settings
    data = Job.model_validate({"task": task, "data": given}).data
    return prepare(data, encoding_config(tokenizer, data, task, max_length))


def encoding_config(tokenizer, data, task="sft", max_length=2048):
    chat = None
    if task != "pretrain":
        settings = data.chat_template, data.template_arguments, data.special_tokens
        chat = Renderer(tokenizer, RenderSettings(*settings))
    overlong, rows = data.overlong or "drop", TASKS[task].rows
    return EncodingConfig(tokenizer, chat, max_length, overlong, rows, data.prompt_template)


def listed(sources):
    return [
        tuple(array.tolist() for array in source.part[index][:2])
        for source in sources
        for index in range(len(source.part))
    ]


def examples(tokenizer, train, **settings):
    return listed(prepared(tokenizer, train, **settings).train)


def learned_runs(example):
    """Each stretch of learned tokens, with all the tokens before it."""
    ids, labels = map(list, example[:2])
    runs, start = [], 0
    for is_learned, run in itertools.groupby(labels, lambda label: label != -100):
        end = start + len(list(run))
        if is_learned:
            runs.append((ids[:start], ids[start:end]))
        start = end
    return runs


def learned(tokenizer, example):
    return tokenizer.decode([label for label in example[1] if label != -100])

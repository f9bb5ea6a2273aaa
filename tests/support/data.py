"""Prepares data in this process, as a job would."""

from determined_llm.config.job import Job
from determined_llm.data.chat import ChatFormat
from determined_llm.data.encoding import EncodingConfig
from determined_llm.data.prepared import prepare


def prepared(tokenizer, train, task="sft", max_length=2048, **settings):
    train = train if isinstance(train, dict) else str(train)
    given = {"train": train, "validation": False} | settings
    data = Job.model_validate({"task": task, "data": given}).data
    chat = ChatFormat(tokenizer, data.chat_template) if task == "sft" else None
    return prepare(data, EncodingConfig(tokenizer, chat, max_length, data.overlong))


def listed(sources):
    return [
        tuple(array.tolist() for array in source.part[index])
        for source in sources
        for index in range(len(source.part))
    ]


def examples(tokenizer, train, **settings):
    return listed(prepared(tokenizer, train, **settings).train)


def learned(tokenizer, example):
    return tokenizer.decode([label for label in example[1] if label != -100])

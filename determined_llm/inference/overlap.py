"""Finds the rows of a test that also stand in a model's training data."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from determined_llm.config.data_settings import Data
from determined_llm.data.layouts import Chat, Layouts, Text
from determined_llm.data.prepared import is_prepared
from determined_llm.data.rows import Row, sample
from determined_llm.data.sources import is_on_hub, open_source
from determined_llm.records.job_file import read_job_file
from determined_llm.utils import objects
from determined_llm.utils.console import log
from determined_llm.utils.errors import UserError

_MOST_BYTES = 5e8


def _key(record: object) -> int:
    """What is asked, whatever its letter case and spacing."""
    if isinstance(record, Chat):
        record = " ".join(turn["content"] for turn in record.messages if turn["role"] == "user")
    text = record.text if isinstance(record, Text) else str(record)
    return hash(" ".join(text.casefold().split()))


def count_in_training(model: Path, prompts: Iterable[object]) -> int | None:
    """None where the training data is not at hand."""
    if not (trained := read_job_file(model).get("hyperparameters", {}).get("data")):
        if model.is_dir():
            log.info(
                "The rows were not compared with training data, as only a run folder names it."
            )
        return None
    keys = list(map(_key, prompts))
    try:
        shared = set(keys).intersection(map(_key, _records(Data.model_validate(trained))))
    except (UserError, ValueError) as error:
        log.info("The rows were not compared with the model's training data: %s", error)
        return None
    return sum(key in shared for key in keys)


def _records(data: Data) -> Iterator[object]:
    for source in data.train.values():
        if is_on_hub(source.path) or is_prepared(source):
            raise UserError(f"{source.path} has no rows here.")
        opened = open_source(source, "data.train", "train")
        if sum(map(objects.size_of, opened.paths)) > _MOST_BYTES:
            raise UserError(f"{source.path} is too large.")
        layouts = Layouts.for_training(
            source.columns or data.columns, "prompts", data.prompt_template
        )
        items = sample(opened.read(layouts.is_header), source.fraction)
        yield from (layouts.record(row) for row in items if isinstance(row, Row))

"""Summarizes a job's data: sizes, the mix, what was dropped, and overlap with validation.

The summary is made of JSON values, and `job.yaml` keeps it under `data`.
"""

import itertools
from typing import Any

from determined_llm.data.reading.rows import normal_name
from determined_llm.data.tokens import accounts
from determined_llm.data.tokens.digests import digest_of
from determined_llm.data.tokens.order import epoch_counts, is_large
from determined_llm.data.tokens.origins import PromptKeys
from determined_llm.data.tokens.overlap import TrainedPrompts, find_trained, name_rows
from determined_llm.data.tokens.prepared import NamedPart, PreparedData
from determined_llm.utils.console import log

_COLUMN_BY_DROP_REASON = {"cut": "finish_reason", "bad_example": "label"}


def summarize(data: PreparedData, finds_overlap: bool = True) -> dict[str, Any]:
    """Return the data's `fingerprint`, and under `train` and `validation` a list of source dicts.

    Each dict has the source's sizes, and statistics of its rows unless it was held out of a
    training source. A training source also has its `share` of an epoch. A validation source has
    `also_in_training`, the number of its rows whose prompts were trained on. That number is None if
    `finds_overlap` is false, or if no overlap was found but the comparison was incomplete.
    """
    sizes = [len(source.part) for source in data.train]
    counts = epoch_counts(sizes, [source.weight for source in data.train])
    train = [
        _sizes(source) | _rows(source) | {"share": count / sum(counts)}
        for source, count in zip(data.train, counts, strict=True)
    ]
    trained_here = data.trained_prompts() if finds_overlap and data.validation else None
    validation = []
    for source in data.validation:
        described = _sizes(source)
        if not data.is_held_out(source):  # Else its training source tells of these rows.
            described |= _rows(source)
        validation.append(described | _overlap(source, data, trained_here))
    return {
        "fingerprint": data.fingerprint(),
        "validation_rows": _digest_of_validation_rows(data),
        "train": train,
        "validation": validation,
    }


def _digest_of_validation_rows(data: PreparedData) -> str | None:
    """Return a digest of the validation rows in any order, or None if there are none or too many.

    It is the same for any tokenizer, except for pretraining blocks, which are keyed by tokens.
    """
    if not data.validation or is_large([source.part.shard_sizes for source in data.validation]):
        return None
    keys = {origin.content for source in data.validation for origin in source.part.origins()}
    return digest_of(sorted(map(int, keys)))


def _overlap(
    source: NamedPart, data: PreparedData, trained_here: TrainedPrompts | None
) -> dict[str, Any]:
    """Compare a validation source with this job's prompts and those of the jobs before it."""
    if trained_here is None or is_large([source.part.shard_sizes]):
        return {"also_in_training": None}
    questions = _questions(source, last_alone=False)
    if data.is_held_out(source):
        # The split has already grouped similar prompts, so against this job's training data only an
        # exact copy of the last prompt counts.
        trained = data.learned_before
        last = _questions(source, last_alone=True)
        is_copy = trained_here.include(question.exact for question in last)
        copies = [question.place for question in itertools.compress(last, is_copy)]
    else:
        trained = trained_here | data.learned_before
        copies = []
    places = list(dict.fromkeys([*find_trained(questions, trained), *copies]))
    if places:
        return {"also_in_training": len(places), "rows_in_training": name_rows(places)}
    is_known = not trained.unlisted and bool(questions or data.is_held_out(source))
    return {"also_in_training": 0 if is_known else None}


def _questions(source: NamedPart, last_alone: bool) -> list[PromptKeys]:
    questions: list[PromptKeys] = []
    for origin in source.part.origins():
        questions += origin.questions(last_alone=last_alone)
    return questions


def overlap_metrics(summary: dict[str, Any]) -> dict[str, float]:
    """Return the metrics `eval_rows_in_training` and `eval_rows_unchecked`, omitting zeros.

    They count the validation rows that were trained on, and those that could not be checked. They
    are reported with each validation, so that a pipeline step that gates on the scores can tell
    whether the scores are contaminated.
    """
    sets = summary["validation"]
    counts = {
        "eval_rows_in_training": sum(each["also_in_training"] or 0 for each in sets),
        "eval_rows_unchecked": sum(s["examples"] for s in sets if s["also_in_training"] is None),
    }
    return {name: count for name, count in counts.items() if count}


def _sizes(source: NamedPart) -> dict[str, Any]:
    return {"name": source.name, "path": source.path} | source.part.sizes()


def _rows(source: NamedPart) -> dict[str, Any]:
    keys = ("counts", "layouts", "unused_columns", "first_dropped", "template_changes")
    return {key: source.account[key] for key in keys if key in source.account}


def remarks(source: dict[str, Any]) -> tuple[list[str], list[str]]:
    """Return `(notes, warnings)` for the user, given one source's dict from `summarize`."""
    counts = source.get("counts", {})
    layouts = source.get("layouts", {})
    if layouts and source.get("labelled_tokens") == 0:  # Only the rewards read a reply.
        notes = [f"{sum(layouts.values()):,} rows read as prompts"]
    else:
        notes = [f"{count:,} rows read as {name}" for name, count in layouts.items()]
    if "preference" in layouts and "pairs" not in counts:
        notes.append("only the chosen reply of each pair is learned")
    if counts.keys() & {"good", "bad"}:
        notes.append(
            f"{counts.get('good', 0):,} rows are labelled good, and {counts.get('bad', 0):,} bad"
        )
    if "pictures" in counts:
        notes.append(
            f"{counts['pictures']:,} pictures take {counts['picture_tokens']:,} tokens, "
            f"{counts['picture_tokens'] / counts['pictures']:,.0f} each"
        )
    if "text_characters" in counts:
        notes.append(f"{counts['text_characters']:,} characters of plain text cut into blocks")
    if "not_sampled" in counts:
        notes.append(f"{counts['not_sampled']:,} rows or text pieces left out by `fraction`")
    has_chats = layouts.keys() - {"text", "tokenized"}
    if has_chats and "template_changes" not in source:
        notes.append("tokenized by an earlier release; prepare it again for today's rules")
    # Leave out a column that is not learned, but by which rows were dropped.
    deciding = [column for reason, column in _COLUMN_BY_DROP_REASON.items() if reason in counts]
    unused = [
        name for name in source.get("unused_columns", ()) if normal_name(name) not in deciding
    ]
    if unused:
        notes.append(f"columns not used: {', '.join(unused)}")
    row_notes, warnings = accounts.row_remarks(source)
    notes += row_notes
    if source.get("also_in_training", 0) is None:
        notes.append("not compared with the training data")
    if source.get("also_in_training"):
        warnings.append(
            f"the prompts of {source['also_in_training']:,} rows are in the training data too, "
            f"of this job or of one before it: {source['rows_in_training']}"
        )
    return notes, warnings


def log_summary(summary: dict[str, Any]) -> None:
    """Log one line with each source's sizes and notes, and one for each of its warnings."""
    for split in ("train", "validation"):
        for source in summary[split]:
            notes, warnings = remarks(source)
            sizes = f"{source['examples']:,} examples, {source['tokens']:,} tokens"
            if source["labelled_tokens"]:
                sizes += f", {source['labelled_tokens']:,} of them to learn"
            log.info("%s: %s: %s", split, source["path"], "; ".join([sizes, *notes]))
            for warning in warnings:
                log.warning("%s: %s: %s", split, source["path"], warning)

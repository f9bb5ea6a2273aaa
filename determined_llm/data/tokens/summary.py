"""An account of a job's data: sizes, the mix, what was dropped, and overlap with validation."""

import itertools
from typing import Any

from determined_llm.data.tokens.order import epoch_counts, is_large
from determined_llm.data.tokens.overlap import TrainedPrompts, find_trained, name_rows
from determined_llm.data.tokens.prepared import DROP_REASONS, NamedPart, PreparedData
from determined_llm.utils.console import log

# What was found in rows that are kept.
_NOTES = {
    "split": "became several examples, as the template rewrites a reply once it is history",
}
_WARNINGS = {
    "lost_text": "have text that the chat template leaves out or changes. Set "
    "`data.chat_template` to one that writes it",
    "lost_calls": "have tool calls that the chat template leaves out. Give each call its own turn",
    "lost_reasoning": "have reasoning that the chat template leaves out. Check "
    "`data.template_arguments`, or set `data.chat_template` to one that writes it",
    "thinking_off": "have reasoning, which is learned, but the template's prompt turns thinking "
    "off. Turn it on in `data.template_arguments`, as with `enable_thinking: true`",
    "stops_early": "have a reply that spells a stop token, where the model will learn to stop. "
    "Remove it from the reply",
    "special_as_text": "spell a special token in a user, system or tool turn, where it stays "
    "text. `data.special_tokens: parse` makes it the token",
    "special_parsed": "spell a special token in a user, system or tool turn, where "
    "`data.special_tokens: parse` makes it the token",
}


def summarize(data: PreparedData, finds_overlap: bool = True) -> dict[str, Any]:
    """`also_in_training` counts rows. It is None where they were not compared with all sources."""
    counts = epoch_counts([len(s.part) for s in data.train], [s.weight for s in data.train])
    own = data.trained_prompts() if finds_overlap and data.validation else None
    return {
        "fingerprint": data.fingerprint(),
        "train": [
            _sizes(source) | _rows(source) | {"share": count / sum(counts)}
            for source, count in zip(data.train, counts, strict=True)
        ],
        "validation": [
            _sizes(source)
            | ({} if data.is_held_out(source) else _rows(source))
            | _overlap(source, data, own)
            for source in data.validation
        ],
    }


def _overlap(source: NamedPart, data: PreparedData, own: TrainedPrompts | None) -> dict[str, Any]:
    """`own` holds the prompts that this job trains on."""
    if own is None or is_large([source.part.shard_sizes]):
        return {"also_in_training": None}
    questions = [question for origin in source.part.origins() for question in origin.questions()]
    if data.is_held_out(source):
        # The split has judged which prompts are the same, so here only an exact copy counts.
        trained = data.learned_before
        last = [each for row in source.part.origins() for each in row.questions(last_alone=True)]
        is_copy = own.include(question.exact for question in last)
        copies = [question.place for question in itertools.compress(last, is_copy)]
    else:
        trained, copies = own | data.learned_before, []
    places = list(dict.fromkeys([*find_trained(questions, trained), *copies]))
    if places:
        return {"also_in_training": len(places), "rows_in_training": name_rows(places)}
    is_known = not trained.unlisted and bool(questions or data.is_held_out(source))
    return {"also_in_training": 0 if is_known else None}


def overlap_metrics(summary: dict[str, Any]) -> dict[str, float]:
    """For each validation, so that a pipeline's gate sees what its scores rest on."""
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
    """Notes and warnings on one source of a summary."""
    counts = source.get("counts", {})
    notes = [f"{count:,} rows read as {name}" for name, count in source.get("layouts", {}).items()]
    if source.get("labelled_tokens") == 0:  # Only the rewards read a reply.
        notes = [f"{sum(source['layouts'].values()):,} rows read as prompts"] if notes else []
    if "preference" in source.get("layouts", {}) and "pairs" not in counts:
        notes.append("only the chosen reply of each pair is learned")
    if counts.keys() & {"good", "bad"}:
        notes.append(
            f"{counts.get('good', 0):,} rows are labelled good, and {counts.get('bad', 0):,} bad"
        )
    if "text_characters" in counts:
        notes.append(f"{counts['text_characters']:,} characters of plain text cut into blocks")
    if "not_sampled" in counts:
        notes.append(f"{counts['not_sampled']:,} rows or text pieces left out by `fraction`")
    has_chats = source.get("layouts", {}).keys() - {"text", "tokenized"}
    if has_chats and "template_changes" not in source:
        notes.append("tokenized by an earlier release; prepare it again for today's rules")
    if source.get("unused_columns"):
        notes.append(f"columns not used: {', '.join(source['unused_columns'])}")
    row_notes, warnings = row_remarks(source)
    notes += row_notes
    if source.get("also_in_training", 0) is None:
        notes.append("not compared with the training data")
    if source.get("also_in_training"):
        warnings.append(
            f"the prompts of {source['also_in_training']:,} rows are in the training data too, "
            f"of this job or of one before it: {source['rows_in_training']}"
        )
    return notes, warnings


def row_remarks(account: dict[str, Any], which: str = "") -> tuple[list[str], list[str]]:
    """Notes and warnings on what became of a source's rows, or of `which` of them."""
    counts = account.get("counts", {})
    rows = f"{which}{counts.get('rows', 0):,} rows"
    notes = [f"the chat template was changed: {c}" for c in account.get("template_changes", [])]
    warnings: list[str] = []
    for what, text in (DROP_REASONS | _NOTES | _WARNINGS).items():
        if what not in counts:
            continue
        share = f"{counts[what]:,} of {rows}"
        said = f"dropped {share}: {text}" if what in DROP_REASONS else f"{share} {text}"
        lines = notes if what == "empty" or what in _NOTES else warnings
        lines.append(f"{said} (first: {account['first_dropped'][what]})")
    if "truncated" in counts:
        warnings.append(f"truncated {counts['truncated']:,} rows, which lose their end token")
    return notes, warnings


def log_summary(summary: dict[str, Any]) -> None:
    for split in ("train", "validation"):
        for source in summary[split]:
            notes, warnings = remarks(source)
            sizes = f"{source['examples']:,} examples, {source['tokens']:,} tokens"
            if source["labelled_tokens"]:
                sizes += f", {source['labelled_tokens']:,} of them to learn"
            log.info("%s: %s: %s", split, source["path"], "; ".join([sizes, *notes]))
            for warning in warnings:
                log.warning("%s: %s: %s", split, source["path"], warning)

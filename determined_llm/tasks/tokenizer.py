"""The task `tokenizer`: train a vocabulary, and merge it into a base tokenizer if asked."""

from collections.abc import Callable
from pathlib import Path

from transformers import PreTrainedTokenizerBase

from determined_llm.config.job import Job
from determined_llm.config.paths import named_inputs
from determined_llm.models.lineage import drop_private_labels
from determined_llm.models.loading import load_tokenizer
from determined_llm.models.location import resolve
from determined_llm.plan import Plan
from determined_llm.runtime.folders import claiming_folder, refuse_foreign_folder, write_result
from determined_llm.runtime.storage import Output
from determined_llm.runtime.trial import Trial
from determined_llm.storage.paths import path_of
from determined_llm.tokenizer.merging import merge_tokenizers
from determined_llm.tokenizer.training import train_tokenizer
from determined_llm.utils.console import log


def run(plan: Plan, trial: Trial) -> None:
    if not trial.ranks.is_chief:
        return  # The trainer already uses every core.
    output = Output(trial, plan.job.output, "tokenizer", "a tokenizer", sources_of(plan.job))
    output.refuse_if_foreign()
    tokenizer = build(plan.job)
    output.write(tokenizer.save_pretrained)
    output.deliver()
    trial.report_progress(1.0)
    log.info("Finished. The tokenizer, of %s tokens, is in %s", f"{len(tokenizer):,}", output.where)


def sources_of(job: Job) -> list[str]:
    return [resolve(name) if kind == "model" else name for _, name, kind in named_inputs(job)]


def build(job: Job) -> PreTrainedTokenizerBase:
    assert job.tokenizer is not None
    base = _load_base(job.tokenizer.merge_into) if job.tokenizer.merge_into else None
    trained = train_tokenizer(job.dataset, job.tokenizer)
    return trained if base is None else merge_tokenizers(base, trained)


def merge(base: str, extra: str) -> PreTrainedTokenizerBase:
    return merge_tokenizers(_load_base(base), load_tokenizer(resolve(extra)))


def _load_base(name: str) -> PreTrainedTokenizerBase:
    """The merged tokenizer takes over its settings."""
    found = resolve(name)
    tokenizer = load_tokenizer(found)
    drop_private_labels(tokenizer, found)
    return tokenizer


def write_folder(
    name: str | Path, make: Callable[[], PreTrainedTokenizerBase], sources: list[str]
) -> None:
    """For the `detllm tokenizer` shortcuts, which need no run folder."""
    out = path_of(str(name))
    with claiming_folder(out, sources):
        refuse_foreign_folder(out, "a tokenizer")
        tokenizer = make()
        write_result(out, "a tokenizer", tokenizer.save_pretrained)
    log.info("The tokenizer, of %s tokens, is in %s", f"{len(tokenizer):,}", out)

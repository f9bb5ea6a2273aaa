"""The task `tokenizer`: train a vocabulary, and merge it into a base tokenizer if asked."""

from collections.abc import Callable
from pathlib import Path

from transformers import PreTrainedTokenizerBase

from determined_llm.config.job import Job
from determined_llm.config.named_inputs import named_inputs
from determined_llm.models.lineage import drop_private_labels
from determined_llm.models.loading import load_tokenizer
from determined_llm.models.names import resolve
from determined_llm.plan import Plan
from determined_llm.runtime.folders import claiming_folder, refuse_foreign_folder, write_result
from determined_llm.runtime.output_store import Output
from determined_llm.runtime.trial import Trial
from determined_llm.storage.paths import path_of
from determined_llm.tokenizer.merging import merge_tokenizers
from determined_llm.tokenizer.training import train_tokenizer
from determined_llm.utils.console import log


def run(plan: Plan, trial: Trial) -> None:
    """Make the job's tokenizer, and write it to the job's `output`. Only rank 0 does any work."""
    if not trial.ranks.is_chief:
        return  # Tokenizer training on one rank already uses every core.
    output = Output(trial, plan.job.output, "tokenizer", "a tokenizer", sources_of(plan.job))
    output.refuse_if_foreign()
    tokenizer = build(plan.job)
    output.write(tokenizer.save_pretrained)
    output.deliver()
    trial.report_progress(1.0)
    log.info("Finished. The tokenizer, of %s tokens, is in %s", f"{len(tokenizer):,}", output.where)


def sources_of(job: Job) -> list[str]:
    """Return the files and folders that the job reads, which its output must not replace."""
    return [resolve(name) if kind == "model" else name for _, name, kind in named_inputs(job)]


def build(job: Job) -> PreTrainedTokenizerBase:
    """Train a tokenizer on the job's data, and merge it into `tokenizer.merge_into` if set."""
    assert job.tokenizer is not None
    base = _load_base(job.tokenizer.merge_into) if job.tokenizer.merge_into else None
    trained = train_tokenizer(job.dataset, job.tokenizer)
    return trained if base is None else merge_tokenizers(base, trained)


def merge(base: str, extra: str) -> PreTrainedTokenizerBase:
    """Return the tokenizer `base` with the tokens of `extra`. Each is a folder or a Hub name."""
    return merge_tokenizers(_load_base(base), load_tokenizer(resolve(extra)))


def _load_base(name: str) -> PreTrainedTokenizerBase:
    """Load a tokenizer to merge into, and drop saved labels that may be private training text."""
    found = resolve(name)
    tokenizer = load_tokenizer(found)
    drop_private_labels(tokenizer, found)
    return tokenizer


def write_folder(
    name: str | Path, make: Callable[[], PreTrainedTokenizerBase], sources: list[str]
) -> None:
    """Call `make`, and save its tokenizer as the folder `name`, without a trial or a run folder.

    The commands of `detllm tokenizer` use this. UserError is raised before `make` is called if the
    folder holds any of the `sources` that `make` reads, or other files that would be lost.
    """
    out = path_of(str(name))
    with claiming_folder(out, sources):
        refuse_foreign_folder(out, "a tokenizer")
        tokenizer = make()
        write_result(out, "a tokenizer", tokenizer.save_pretrained)
    log.info("The tokenizer, of %s tokens, is in %s", f"{len(tokenizer):,}", out)

"""The task `prepare`: tokenize a job's data ahead of training."""

from determined_llm.config.data import Data
from determined_llm.config.job import Job
from determined_llm.config.named_inputs import named_inputs
from determined_llm.data.tokens import preparing
from determined_llm.data.tokens.cache import TokenCache
from determined_llm.data.tokens.digests import digest_of
from determined_llm.data.tokens.encoding import EncodingConfig
from determined_llm.data.tokens.prepared import open_folder, prepare
from determined_llm.data.tokens.shard_writer import Stretch
from determined_llm.data.tokens.summary import log_summary, summarize
from determined_llm.data.tokens.uses import name_entries, stretches_to_shard
from determined_llm.data.tokens.workers import Workers
from determined_llm.models.loading import ModelSpec
from determined_llm.models.names import fetch_without_weights
from determined_llm.plan import Plan
from determined_llm.runtime import detignore
from determined_llm.runtime.output_store import Output
from determined_llm.runtime.trial import Trial
from determined_llm.storage.interface import UNFINISHED
from determined_llm.training.inputs import encoding_config
from determined_llm.utils.console import log


def run(plan: Plan, trial: Trial) -> None:
    """Write the job's data as a prepared folder at its `output`. All ranks must call it.

    Large sources are divided into *stretches*, each one large file or several small ones. The ranks
    share the stretches, and an interrupted job resumes where it stopped. If there are no stretches,
    because the sources are small or already prepared, rank 0 (the chief) does all the work.
    """
    job = plan.job
    data = job.dataset
    recipe = _recipe_without_weights(job)
    sources = [each.name for each in named_inputs(job)]
    output = Output(trial, job.output, "data", "prepared data", sources)
    stretches = stretches_to_shard(data)
    if stretches:
        _write_on_all_ranks(data, TokenCache(data, recipe), stretches, output, trial)
    elif trial.ranks.is_chief:  # One tokenizer uses every core, and is done in a moment.
        output.refuse_if_foreign()
        examples = prepare(data, recipe)
        log_summary(summarize(examples))
        output.write(examples.save)
    if trial.ranks.is_chief:
        output.deliver()
        trial.report_progress(1.0)
        log.info("Finished. The prepared data is in %s", output.where)


def _recipe_without_weights(job: Job) -> EncodingConfig:
    """Return the job's rules for tokenizing, without downloading its model's weights."""
    model = job.base_model
    names = {
        "name": fetch_without_weights(model.name),
        "tokenizer": fetch_without_weights(model.tokenizer),
    }
    return encoding_config(job, ModelSpec.of(model.model_copy(update=names), images=job.images))


def _write_on_all_ranks(
    data: Data, cache: TokenCache, stretches: list[Stretch], output: Output, trial: Trial
) -> None:
    """Tokenize the stretches into shard files on all ranks, and publish them from the chief.

    Tokenizing is skipped if an earlier launch already finished the same job.
    """
    trial.begin(None)
    workers = Workers(trial)
    target = output.path
    # Compute a digest that names each stretch. Pass indices to the workers, which inherit the
    # stretches and so need no copies of them.
    names = workers.map(lambda index: cache.name_stretch(stretches[index]), range(len(stretches)))
    writer = cache.shard_writer(preparing.work_folder(target), stretches, names)
    weights = [(name, source.weight) for name, source in data.train.items()]
    job_digest = digest_of([names, weights])

    finished = None
    if workers.is_chief:
        finished = preparing.find_written(target, job_digest)
        if finished is None:
            output.refuse_if_foreign()
            preparing.begin(writer.folder)
    was_finished = workers.allgather(finished is not None)[0]  # Only the chief has looked.
    if not was_finished:
        splits = name_entries(data, preparing.write_shards(writer, workers))
        if workers.is_chief:
            preparing.finish(writer, splits, job_digest)
    if not workers.is_chief:
        return

    if target.on_disk:
        output.refuse_if_foreign()  # The folder may have been written to meanwhile.
        detignore.leave_out(target.on_disk)
    if target.on_disk or (target / UNFINISHED).is_file():
        preparing.publish(finished or writer.folder, target)
    log_summary(summarize(open_folder(target, cache.root), finds_overlap=False))

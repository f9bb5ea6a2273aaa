"""The task `prepare`: tokenize a job's data ahead of training."""

from determined_llm.config.data_settings import Data
from determined_llm.config.paths import named_inputs
from determined_llm.data.tokens import prepared, preparing
from determined_llm.data.tokens.cache import Cache
from determined_llm.data.tokens.sharding import ShardWriter
from determined_llm.data.tokens.summary import log_summary, summarize
from determined_llm.data.tokens.workers import Workers
from determined_llm.models.loading import ModelSpec
from determined_llm.models.location import fetch_without_weights
from determined_llm.plan import Plan
from determined_llm.runtime import detignore
from determined_llm.runtime.storage import Output
from determined_llm.runtime.trial import Trial
from determined_llm.storage.paths import UNFINISHED
from determined_llm.training.inputs import encoding_config
from determined_llm.utils.console import log


def run(plan: Plan, trial: Trial) -> None:
    job, data = plan.job, plan.job.dataset
    model = job.base_model
    names = {
        "name": fetch_without_weights(model.name),
        "tokenizer": fetch_without_weights(model.tokenizer),
    }
    recipe = encoding_config(job, ModelSpec.of(model.model_copy(update=names)))
    sources = [each.name for each in named_inputs(job)]
    output = Output(trial, job.output, "data", "prepared data", sources)
    if stretches := prepared.stretches_to_shard(data):
        writer = Cache(data, recipe).shard_writer(preparing.work_folder(output.path), stretches)
        _write_in_shards(data, writer, output, trial)
    elif trial.ranks.is_chief:  # One tokenizer uses every core, and is done in a moment.
        output.refuse_if_foreign()
        examples = prepared.prepare(data, recipe)
        log_summary(summarize(examples))
        output.write(examples.save)
    if trial.ranks.is_chief:
        output.deliver()
        trial.report_progress(1.0)
        log.info("Finished. The prepared data is in %s", output.where)


def _write_in_shards(data: Data, writer: ShardWriter, output: Output, trial: Trial) -> None:
    trial.begin(None)
    workers, target = Workers(trial), output.path
    writer.names = workers.map(writer.name_stretch, range(len(writer.stretches)))
    job = preparing.job_digest(writer, [(name, s.weight) for name, s in data.train.items()])
    found = None
    if workers.is_chief and not (found := preparing.find_written(target, job)):
        output.refuse_if_foreign()
        preparing.begin(writer.folder)
    if not workers.allgather(found)[0]:
        splits = prepared.name_entries(data, preparing.write_shards(writer, workers))
        if workers.is_chief:
            preparing.write_manifest(writer, splits, job)
    if not workers.is_chief:
        return
    if output.folder:  # It may have been written to meanwhile.
        output.refuse_if_foreign()
        detignore.leave_out(output.folder)
    if output.folder or (target / UNFINISHED).is_file():
        preparing.publish(found or writer.folder, target)
    log_summary(summarize(prepared.open_folder(target, writer.cache), finds_overlap=False))

"""The task `prepare`: tokenize a job's data ahead of training."""

from determined_llm.data.summary import log_summary, summarize
from determined_llm.plan import Plan
from determined_llm.runtime.storage import Output
from determined_llm.runtime.trial import Trial
from determined_llm.tasks.inputs import load_inputs
from determined_llm.utils.console import log


def run(plan: Plan, trial: Trial) -> None:
    if not trial.ranks.is_chief:
        return  # The tokenizer already uses every core.
    output = Output(trial, plan.job.output, "data")
    data = load_inputs(plan.job).data
    log_summary(summarize(data))
    output.write(data.save)
    trial.report_progress(1.0)
    log.info("Finished. The prepared data is in %s", output.where)

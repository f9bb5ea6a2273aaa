"""Settings of generation, engines and evaluation that do not work together."""

from collections.abc import Iterator

from determined_llm.config.engines import ENGINES
from determined_llm.config.inference_settings import EngineConfig
from determined_llm.config.job import Job

TEMPLATE_KEYS = {"template_arguments", "special_tokens"}
PERPLEXITY_KEYS = {"system", "prompt_template", *TEMPLATE_KEYS}
PROMPT_KEYS = {"chat", *PERPLEXITY_KEYS}
_PATH, _MODEL = "hyperparameters.generation", "hyperparameters.model"
_OUTPUTS = (".jsonl", ".csv", ".parquet")
_SET_BY_THE_JOB = ("--host", "--port", "--api-key", "--uds", "--served-model-name", "--model")


def inference_conflicts(job: Job) -> Iterator[str]:
    yield from _sampling_conflicts(job)
    yield from _prompt_conflicts(job)
    yield from _engine_conflicts(job.engine, "hyperparameters.engine")
    if judge := job.evaluation.judge:
        yield from _engine_conflicts(judge.engine, "hyperparameters.evaluation.judge.engine")
    yield from _evaluation_conflicts(job)
    if job.engine.spec.is_remote and job.model:
        passed_on = (
            {"revision", "dtype", "trust_remote_code"} if job.engine.spec.knows_model else ()
        )
        for key in sorted(job.model.model_fields_set - {"name", *passed_on}):
            yield f"{_MODEL}.{key}: the server loads the model. Set it there."
    if job.engine.spec.splits_model and job.model and job.model.quantization:
        yield f"{_MODEL}.quantization: DeepSpeed cannot split quantized weights. Remove one."
    if job.export.public and not job.export.hub:
        yield "hyperparameters.export.public: only `hub` uses it. Add that."
    if job.input and job.input.weight is not None:
        yield "hyperparameters.input.weight: there is one input, and it is read once. Remove it."
    if job.task == "infer" and job.output and not job.output.endswith(_OUTPUTS):
        kinds = "a .jsonl, .csv or .parquet file"
        yield f"hyperparameters.output: expected {kinds}, got {job.output!r}."


def _sampling_conflicts(job: Job) -> Iterator[str]:
    generation, given = job.generation, job.generation.model_fields_set
    if generation.choices:
        for key in sorted(given - {"choices", "logprobs", *PROMPT_KEYS}):
            yield f"{_PATH}.{key}: `choices` are scored, and nothing is generated. Remove it."
        if job.engine.spec.is_remote:
            yield (
                f"{_PATH}.choices: a server does not score them. Use the local engine, or a "
                "`json_schema` with an `enum`."
            )
    elif generation.temperature == 0:
        several = {"n"} if generation.n > 1 else set()
        for key in sorted(given & {"top_p", "top_k", "min_p", "seed", *several}):
            yield f"{_PATH}.{key}: greedy answers ignore it. Set `temperature`."
    if generation.json_schema is not None and generation.stop:
        yield f"{_PATH}.stop: it would cut the JSON short. Remove it."
    if job.task != "infer" and generation.n > 1:
        yield f"{_PATH}.n: one answer to each row is scored. Remove it."
    if job.spec.method and generation.logprobs:
        yield f"{_PATH}.logprobs: training keeps no answers. Remove it."


def _prompt_conflicts(job: Job) -> Iterator[str]:
    generation = job.generation
    for key in sorted(generation.model_fields_set & {"system", *TEMPLATE_KEYS}):
        if job.spec.method:
            yield f"{_PATH}.{key}: training uses its own prompts. Set `data.{key}` instead."
        elif generation.chat is False:
            yield f"{_PATH}.{key}: `chat: false` uses no chat template. Remove one of the two."
        elif key == "special_tokens" and job.engine.spec.is_remote:
            yield f"{_PATH}.{key}: the server tokenizes the prompts. Remove it."
    if job.spec.method:
        for key in sorted(generation.model_fields_set & {"prompt_template", "chat"}):
            yield f"{_PATH}.{key}: training uses its own prompts. Remove it."
    roles = set(job.input.columns or {}) if job.input else set()
    if generation.prompt_template and roles - {"completion", "system", "chosen", "rejected"}:
        yield "hyperparameters.input.columns: with a template, name only `completion`."
    for role in sorted(roles & {"label", "margin"}):
        yield f"hyperparameters.input.columns.{role}: only training reads it. Remove it."


def _engine_conflicts(engine: EngineConfig, path: str) -> Iterator[str]:
    if engine.name == "server" and not str(engine.url).startswith(("http://", "https://")):
        yield f"{path}.url: expected an address such as http://localhost:8000/v1."
    if {"@", "?", "#"} & set(engine.url or ""):
        yield f"{path}.url: the config is logged. Use `key_variable` for a login or a query."
    for key in sorted(engine.model_fields_set - {*engine.spec.keys}):
        if owner := next((name for name, other in ENGINES.items() if key in other.keys), None):
            yield f"{path}.{key}: only `name: {owner}` uses it. Add that."
    for argument in engine.arguments:
        if (flag := argument.partition("=")[0].replace("_", "-")) in _SET_BY_THE_JOB:
            yield f"{path}.arguments: the job sets {flag}. Remove it."


def _evaluation_conflicts(job: Job) -> Iterator[str]:
    evaluation, path = job.evaluation, "hyperparameters.evaluation"
    given, answers = evaluation.model_fields_set, evaluation.needs_answers
    read = set(PERPLEXITY_KEYS) if job.scores_perplexity else set()
    if evaluation.lm_eval:
        read |= {"chat", "template_arguments"} if job.generation.chat else {"chat"}
    if job.task != "infer" and job.generation.model_fields_set - read and not answers:
        yield f"{_PATH}: nothing is generated. Add `{path}.metrics`."
    if job.spec.method:
        for key in sorted(given - ({"metrics", "rows"} if evaluation.metrics else {"metrics"})):
            yield f"{path}.{key}: training computes only `metrics`, on `rows` rows. Remove it."
    if job.task != "evaluate":
        return
    if not job.input and (answers or evaluation.perplexity or not evaluation.lm_eval):
        yield "hyperparameters.input: there is nothing to score. Name a file."
    if evaluation.perplexity is False and not answers and (job.input or not evaluation.lm_eval):
        yield f"{path}.perplexity: nothing else scores the input. Add `metrics`."
    if given & {"window", "stride"} and not job.scores_perplexity:
        yield f"{path}: `window` and `stride` serve perplexity, which is not scored. Remove them."
    if job.engine.batch_size and not (answers or evaluation.lm_eval):
        yield "hyperparameters.engine.batch_size: perplexity does not use it. Remove it."
    needs_logits = evaluation.lm_eval or evaluation.perplexity or not answers
    if job.engine.spec.is_remote and (needs_logits or given & {"window", "stride"}):
        yield "hyperparameters.engine.name: a server gives only answers. Score with `metrics`."

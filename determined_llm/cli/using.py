"""The commands that use a trained model: `evaluate`, `infer`, `chat` and `export`.

Each builds a job from its flags (a `FlagJob`), so it needs no experiment file.
"""

import functools
import tempfile
from pathlib import Path
from typing import Annotated, Any

import typer

from determined_llm.cli import options
from determined_llm.cli.flags import FlagJob
from determined_llm.cli.options import MODEL, Columns, Overrides, argument, option, switch
from determined_llm.utils import strict_json
from determined_llm.utils.console import log, stdout_to_stderr
from determined_llm.utils.errors import UserError
from determined_llm.utils.libraries import quiet_libraries

app = typer.Typer()
command = functools.partial(options.command, app, "Use a model")

ModelName = Annotated[str, option("MODEL", MODEL, "--model")]
Slots = Annotated[int, option("N", "GPUs or CPU processes to use. Default: 1.", min=1)]
MaxNewTokens = Annotated[int | None, option("N", "The longest answer. Default: 256.")]
ChoicesFile = Annotated[str | None, option("FILE", "Answer with one of its lines.")]
Classify = Annotated[bool, switch("--classify", "Answer with a label that it was trained on.")]
Schema = Annotated[str | None, option("FILE", "Answer in JSON of this schema.")]
System = Annotated[str | None, option("TEXT", "A system prompt, in place of the model's own.")]
Temperature = Annotated[float | None, option("T", "0, the default, is greedy.")]
Against = Annotated[str | None, option("MODEL", "Another model, or `base`.")]
Tools = Annotated[list[str] | None, option("FILE.py:NAME", "A function that the model may call.")]
Cluster = Annotated[bool, switch("--cluster", "Submit it to DET_MASTER, and print its link.")]


def run_here(job: FlagJob, overrides: list[str] | None, slots: int) -> Any:
    """Run the job in a temporary run folder. Return its `scores.json`, or None if it has none."""
    from determined_llm.local.run import run_experiment
    from determined_llm.records.run_folder import SCORES_FILE
    from determined_llm.storage import files

    with tempfile.TemporaryDirectory(prefix="detllm-") as scratch, job.naming_flags():
        experiment = job.experiment(overrides)
        status = run_experiment(experiment, slots, Path(scratch), resume=None, track=False)
        if status:
            raise typer.Exit(status)
        scores = Path(scratch, SCORES_FILE)
        return files.read_json(scores) if scores.exists() else None


def submit(job: FlagJob, overrides: list[str] | None, slots: int | None) -> None:
    """Check the job, and submit it to the master that DET_MASTER names."""
    quiet_libraries()
    from determined_llm.cli.submitting import submit_job

    with job.naming_flags():
        job.experiment(overrides)  # It refuses a `--config` that undoes a flag.
        submit_job(job.values, overrides or [], slots)


@command("detllm evaluate --model runs/tickets --data test.csv --metric labels --against base")
def evaluate(
    model: ModelName,
    data: Annotated[str | None, option("FILE", "A text file, or rows with answers.")] = None,
    metric: Annotated[
        list[str] | None,
        option("NAME", "labels, json, numeric_match, math, exact_match, rouge, FILE.py:NAME."),
    ] = None,
    against: Against = None,
    lm_eval: Annotated[list[str] | None, option("TASK", "A task of lm-eval.")] = None,
    no_perplexity: Annotated[bool, switch("--no-perplexity", "Score only the answers.")] = False,
    window: Annotated[int | None, option("N", "Tokens in a perplexity window.")] = None,
    stride: Annotated[int | None, option("N", "Tokens between windows.")] = None,
    worst: Annotated[int | None, option("N", "List the rows with the highest loss.")] = None,
    classify: Classify = False,
    choices: ChoicesFile = None,
    json_schema: Schema = None,
    system: System = None,
    tool: Tools = None,
    columns: Columns = None,
    max_new_tokens: MaxNewTokens = None,
    output: Annotated[str | None, option("DIR", "A folder that keeps every answer.")] = None,
    as_json: Annotated[bool, switch("--json", "Print one JSON object.")] = False,
    slots: Slots = 1,
    cluster: Cluster = False,
    overrides: Overrides = None,
) -> None:
    """Score a model: perplexity, metrics on its answers, or lm-eval's tasks."""
    from determined_llm.records.run_folder import SCORES_PAGE
    from determined_llm.storage import files

    job = FlagJob(
        "evaluate", model=model, data=data, column=options.roles(columns), output=output,
        metric=metric, against=against, lm_eval=lm_eval, no_perplexity=no_perplexity,
        window=window, stride=stride, worst=worst, classify=classify, choices=choices,
        json_schema=json_schema, system=system, max_new_tokens=max_new_tokens, tool=tool,
    )  # fmt: skip
    if cluster and as_json:
        raise UserError("--json: with --cluster there are no scores yet. Remove it.")
    if cluster:
        submit(job, overrides, slots)
        return
    job.start(overrides)
    from determined_llm.data.tokens.digests import cache_folder, digest_of

    # Without --output, write to a cache folder named after the command's settings, so that
    # repeating an interrupted command resumes it. The folder is removed once there are scores.
    name = digest_of([job.values, overrides, str(Path.cwd())])
    resume_folder = cache_folder(None) / "evaluations" / name
    job.values["output"] = output or str(resume_folder)
    # Keep stdout for the scores. lm-eval and DeepSpeed would print to it.
    with stdout_to_stderr():
        scores = run_here(job, overrides, slots)
    # A run that was paused, as by Ctrl-C, has no scores yet.
    if scores:
        from determined_llm.records.scores import print_scores

        if as_json:
            print(strict_json.dumps(scores))
        else:
            print_scores(scores)
        if output:
            log.info("The answers and the report, %s, are in %s", SCORES_PAGE, output)
        files.remove_folder(resume_folder)


@command("detllm infer --model runs/tickets --input new.csv --output answers.csv")
def infer(
    model: ModelName,
    source: Annotated[str, option("FILE", "Prompts, chats or batch requests.", "--input")],
    output: Annotated[str | None, option("FILE", "A .jsonl, .csv or .parquet file.")] = None,
    columns: Columns = None,
    max_new_tokens: MaxNewTokens = None,
    temperature: Temperature = None,
    classify: Classify = False,
    choices: ChoicesFile = None,
    json_schema: Schema = None,
    system: System = None,
    tool: Tools = None,
    stop: Annotated[list[str] | None, option("TEXT", "A text that ends an answer.")] = None,
    slots: Slots = 1,
    cluster: Cluster = False,
    overrides: Overrides = None,
) -> None:
    """Answer every row of a file. Ctrl-C pauses; the same command resumes."""
    if not (output or cluster):
        raise UserError("--output: name the file to write, such as answers.jsonl.")
    job = FlagJob(
        "infer", model=model, input=source, column=options.roles(columns), output=output,
        max_new_tokens=max_new_tokens, temperature=temperature, stop=stop, classify=classify,
        choices=choices, json_schema=json_schema, system=system, tool=tool,
    )  # fmt: skip
    if cluster:
        submit(job, overrides, slots)
        return
    job.start(overrides)
    run_here(job, overrides, slots)


@command("detllm chat runs/tickets --against base")
def chat(
    model: Annotated[str, argument("MODEL", MODEL)],
    against: Against = None,
    image: Annotated[list[str] | None, option("FILE", "A picture for the first turn.")] = None,
    system: System = None,
    tool: Tools = None,
    max_new_tokens: MaxNewTokens = None,
    temperature: Temperature = None,
    classify: Classify = False,
    overrides: Overrides = None,
) -> None:
    """Talk to a model. Each line of the terminal, or of a pipe, is a turn."""
    quiet_libraries()
    from determined_llm.cli.conversation import chat
    from determined_llm.local.run import checked_job

    job = FlagJob(
        "infer", system=system, max_new_tokens=max_new_tokens, temperature=temperature,
        classify=classify, tool=tool,
    )  # fmt: skip
    job.values |= {"model": model, "input": "-"}
    with job.naming_flags():
        experiment = job.experiment(overrides)
        chat(checked_job(experiment, slots=1), against, image or [])


@command("detllm export runs/tickets --to tickets-model --gguf q8_0")
def export(
    model: Annotated[str, argument("RUN", "A run, model or tokenizer, or experiment:ID.")],
    to: Annotated[str | None, option("DIR", "The folder to write.")] = None,
    dtype: Annotated[str | None, option("TYPE", "float32, bfloat16 or float16.")] = None,
    registry: Annotated[str | None, option("NAME", "Also register it under this name.")] = None,
    dvc: Annotated[bool, switch("--dvc", "Also add it to DVC, and push.")] = False,
    hub: Annotated[str | None, option("NAME", "Also push it to this Hub repository.")] = None,
    public: Annotated[bool, switch("--public", "Let that repository be public.")] = False,
    gguf: Annotated[str | None, option("TYPE", "Add model.gguf, such as q8_0.")] = None,
    llama_cpp: Annotated[str | None, option("DIR", "llama.cpp's source, for --gguf.")] = None,
    trust_remote_code: Annotated[
        bool, switch("--trust-remote-code", "Run the model's own code.")
    ] = False,
    cluster: Cluster = False,
    overrides: Overrides = None,
) -> None:
    """Write one folder that plain transformers loads, with any adapter merged."""
    if not (to or cluster):
        raise UserError("--to: name the folder to write.")
    job = FlagJob(
        "export", to=to, dtype=dtype, trust_remote_code=trust_remote_code, registry=registry,
        dvc=dvc, hub=hub, public=public, gguf=gguf, llama_cpp=llama_cpp,
    )  # fmt: skip
    job.values.setdefault("model", {})["name"] = model
    if cluster:
        submit(job, overrides, slots=None)
    else:
        job.start(overrides)
        run_here(job, overrides, slots=1)

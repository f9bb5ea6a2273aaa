"""The `detllm` command. Each command imports what it needs, so that --help is quick."""

import enum
import io
import json
import os
import sys
import tempfile
from pathlib import Path
from typing import Annotated, Any

import typer

from determined_llm import __version__
from determined_llm.utils import outages
from determined_llm.utils.allocator import tune_allocator
from determined_llm.utils.console import log, printable, quiet_libraries, stdout_to_stderr
from determined_llm.utils.errors import EXIT_USER_ERROR, UserError, raise_problems

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
tokenizer_app = typer.Typer(no_args_is_help=True, help="Train and merge tokenizers.")
app.add_typer(tokenizer_app, name="tokenizer")

ConfigFile = Annotated[Path, typer.Argument(metavar="CONFIG", help="An experiment file.")]
Overrides = Annotated[
    list[str] | None,
    typer.Option("--config", metavar="KEY=VALUE", help="Set a value, as in training.max_steps=10."),
]
OutFolder = Annotated[str, typer.Option(help="The folder to write.")]
ModelName = Annotated[str, typer.Option(help="A Hub name, folder, run folder or checkpoint.")]
Slots = Annotated[int, typer.Option(min=1, help="GPUs or CPU processes to use.")]
MaxNewTokens = Annotated[int | None, typer.Option(help="The longest answer. Default: 256.")]
Dtype = Annotated[str | None, typer.Option(help="float32, bfloat16 or float16.")]
Columns = Annotated[
    list[str] | None,
    typer.Option("--column", metavar="ROLE=NAME", help="A column's role, as in prompt=Subject."),
]
Choices = Annotated[str | None, typer.Option(metavar="FILE", help="Answer with one of its lines.")]
Classify = Annotated[
    bool, typer.Option("--classify", help="Answer with a label that it was trained on.")
]
Schema = Annotated[str | None, typer.Option(metavar="FILE", help="Answer in JSON of this schema.")]
System = Annotated[str | None, typer.Option(help="A system prompt, in place of the model's own.")]
Temperature = Annotated[float | None, typer.Option(help="0, the default, is greedy.")]
Against = Annotated[str | None, typer.Option(help="Another model, or `base`.")]
Trust = Annotated[bool, typer.Option("--trust-remote-code", help="Run the model's own code.")]


class Algorithm(enum.StrEnum):
    BPE = "bpe"
    UNIGRAM = "unigram"


def _show_version(asked: bool) -> None:
    if asked:
        print(__version__)
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Train language models from one YAML file, on a Determined cluster or on this machine."""


@app.command()
def run(
    file: ConfigFile,
    overrides: Overrides = None,
    slots: Annotated[
        int | None,
        typer.Option(min=1, help="GPUs or CPU processes to use; in a search, for all trials."),
    ] = None,
    out: Annotated[Path | None, typer.Option(help="The run folder. Default: runs/NAME.")] = None,
    resume: Annotated[
        str | None, typer.Option(metavar="CHECKPOINT", help="Go on from this folder or UUID.")
    ] = None,
    track: Annotated[
        bool, typer.Option("--track", help="Show the run in the Web UI of DET_MASTER.")
    ] = False,
) -> None:
    """Run an experiment file on this machine. Ctrl-C pauses; the same command resumes."""
    from determined_llm.config.experiment import load_experiment
    from determined_llm.local.run import run_experiment

    experiment = load_experiment(file, overrides or ())
    raise typer.Exit(run_experiment(experiment, slots, out, resume, track))


@app.command()
def check(
    file: ConfigFile,
    overrides: Overrides = None,
    local: Annotated[
        bool, typer.Option("--local", help="Check it for this machine, not for a cluster.")
    ] = False,
    device_memory: Annotated[
        float | None, typer.Option(min=0, metavar="GB", help="Also say whether it fits a device.")
    ] = None,
    rehearse: Annotated[
        bool, typer.Option("--rehearse", help="Also run a few steps, with a pause and a resume.")
    ] = False,
) -> None:
    """Find a file's mistakes before it queues, and estimate its memory."""
    from determined_llm.config.experiment import load_experiment

    experiment = load_experiment(file, overrides or ())
    quiet_libraries()
    from determined_llm.preflight import check, rehearsal

    findings = check.check(experiment, local, device_memory)
    for note in findings.notes:
        print(printable(note), flush=True)
    raise_problems(findings.problems)
    if rehearse:
        rehearsal.rehearse(experiment)
    print(f"Found no problem in {file}.")


@app.command()
def init(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A new or empty folder.")],
    recipe: Annotated[str, typer.Option(help="A shipped recipe, such as qlora.")] = "const",
    model: Annotated[str | None, typer.Option(help="Your own model.")] = None,
    data: Annotated[Path | None, typer.Option(help="Your own data file.")] = None,
    columns: Columns = None,
) -> None:
    """Write an experiment folder that runs here and on a cluster."""
    from determined_llm.cli import scaffold

    scaffold.create(folder, recipe, model, data, _roles(columns))
    print(f"Wrote {folder}. In it, run one of these:")
    print(
        "  detllm check const.yaml\n  detllm run const.yaml\n  det experiment create const.yaml ."
    )


@app.command()
def report(
    folder: Annotated[Path, typer.Argument(metavar="RUN", help="A run, search or checkpoint.")],
) -> None:
    """Write report.html, also for a run in progress."""
    from determined_llm.records.report import write_report
    from determined_llm.records.run_folder import RunFolder

    run = RunFolder(folder)
    if not (run.job.exists() or run.metrics.exists()):
        raise UserError(f"{folder} is not a run folder, as it has no {run.job.name}. Name one.")
    print(write_report(run))


@app.command()
def data(
    file: ConfigFile,
    overrides: Overrides = None,
    examples: Annotated[int, typer.Option(min=0, help="How many to show of each source.")] = 2,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print each training example's tokens and labels.")
    ] = False,
) -> None:
    """Show what a job will train on."""
    from determined_llm.config.experiment import load_experiment
    from determined_llm.data import preview, summary
    from determined_llm.local.run import checked_job
    from determined_llm.tasks.inputs import load_inputs

    experiment = load_experiment(file, overrides or ())
    quiet_libraries()
    job = checked_job(experiment, experiment.slots)
    if job.model is None or job.data is None:
        raise UserError(f"Task {job.task} makes no examples. Name a training or prepare job.")
    inputs = load_inputs(job)
    if as_json:
        summary.log_summary(summary.summarize(inputs.data))
        preview.print_json_lines(inputs.data)
    else:
        preview.print_preview(inputs.data, inputs.model.tokenizer, examples)


@app.command()
def best(
    experiment: Annotated[int, typer.Argument(help="An experiment's id on DET_MASTER.")],
    out: Annotated[Path, typer.Option(help="Where to write the winner's file.")] = Path(
        "best.yaml"
    ),
) -> None:
    """Rank the trials of a search that ran on a cluster, and write the winner as one trial."""
    from determined_llm.records.report import write_search_report
    from determined_llm.records.results import conclude
    from determined_llm.runtime.experiments import read_experiment

    config, results, _ = read_experiment(experiment)
    write_search_report(page := out.with_name("report.html"), config, results)
    log.info("The report is %s", page)
    conclude(config, results, out)


def _given(**values: object) -> dict[str, Any]:
    """A job's section, of the options that were set."""
    return {
        key: v
        for key, v in values.items()
        if v is not None and v is not False and v not in ({}, [])
    }


def _roles(columns: list[str] | None) -> dict[str, str]:
    roles: dict[str, str] = {}
    for column in columns or []:
        role, _, name = column.partition("=")
        if not name or role in roles:
            raise UserError(f"--column {column}: expected ROLE=NAME, once for each role.")
        roles[role] = name
    return roles


def _run_job(job: dict[str, Any], overrides: list[str] | None, slots: int = 1) -> Any:
    """In a run folder that does not last. Returns the job's scores, if it has any."""
    from determined_llm.local.run import run_shortcut
    from determined_llm.records.run_folder import SCORES_FILE
    from determined_llm.utils import files

    with tempfile.TemporaryDirectory(prefix="detllm-") as scratch:
        if status := run_shortcut(job, overrides or [], slots, Path(scratch)):
            raise typer.Exit(status)
        scores = Path(scratch, SCORES_FILE)
        return files.read_json(scores) if scores.exists() else None


@app.command()
def infer(
    model: ModelName,
    source: Annotated[str, typer.Option("--input", help="Prompts, chats or batch requests.")],
    output: Annotated[str, typer.Option(help="A .jsonl, .csv or .parquet file.")],
    columns: Columns = None,
    max_new_tokens: MaxNewTokens = None,
    temperature: Temperature = None,
    classify: Classify = False,
    choices: Choices = None,
    json_schema: Schema = None,
    system: System = None,
    stop: Annotated[list[str] | None, typer.Option(help="A text that ends an answer.")] = None,
    slots: Slots = 1,
    overrides: Overrides = None,
) -> None:
    """Answer every row of a file. Ctrl-C pauses; the same command resumes."""
    generation = _given(max_new_tokens=max_new_tokens, temperature=temperature, stop=stop)
    generation |= _given(choices=choices or classify, json_schema=json_schema, system=system)
    rows = _given(path=source, columns=_roles(columns))
    job = _given(task="infer", model=model, input=rows, output=output, generation=generation)
    _run_job(job, overrides, slots)


@app.command()
def evaluate(
    model: ModelName,
    data: Annotated[str | None, typer.Option(help="A text file, or rows with answers.")] = None,
    window: Annotated[int | None, typer.Option(help="Tokens in a perplexity window.")] = None,
    stride: Annotated[int | None, typer.Option(help="Tokens between windows.")] = None,
    metric: Annotated[
        list[str] | None,
        typer.Option(
            help="labels, json, numeric_match, exact_match, rouge, FILE.py:NAME and more."
        ),
    ] = None,
    lm_eval: Annotated[list[str] | None, typer.Option(help="A task of lm-eval.")] = None,
    against: Against = None,
    no_perplexity: Annotated[
        bool, typer.Option("--no-perplexity", help="Score only the answers.")
    ] = False,
    classify: Classify = False,
    choices: Choices = None,
    json_schema: Schema = None,
    system: System = None,
    columns: Columns = None,
    max_new_tokens: MaxNewTokens = None,
    output: Annotated[str | None, typer.Option(help="A folder that keeps every answer.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    slots: Slots = 1,
    overrides: Overrides = None,
) -> None:
    """Score a model: perplexity, metrics on its answers, or lm-eval's tasks."""
    from determined_llm.data.digests import cache_folder, digest_of
    from determined_llm.utils import files

    scored = _given(window=window, stride=stride, metrics=metric, lm_eval=lm_eval, against=against)
    scored |= {"perplexity": False} if no_perplexity else {}
    generation = _given(max_new_tokens=max_new_tokens, json_schema=json_schema, system=system)
    generation |= _given(choices=choices or classify)
    rows = _given(path=data, columns=_roles(columns))
    job = _given(task="evaluate", model=model, input=rows, evaluation=scored, generation=generation)
    until_finished = (
        cache_folder(None) / "evaluations" / digest_of([job, overrides, str(Path.cwd())])
    )
    job["output"] = output or str(until_finished)
    with stdout_to_stderr():  # lm-eval and DeepSpeed print there.
        scores = _run_job(job, overrides, slots)
    if scores:  # There are none after a pause.
        from determined_llm.records.scores import print_scores

        print(json.dumps(scores)) if as_json else print_scores(scores)
        files.remove_folder(until_finished)


@app.command()
def export(
    model: Annotated[str, typer.Argument(metavar="RUN", help="A run, model or tokenizer.")],
    to: Annotated[str, typer.Option(help="The folder to write.")],
    dtype: Dtype = None,
    registry: Annotated[str | None, typer.Option(help="Also register it under this name.")] = None,
    dvc: Annotated[bool, typer.Option("--dvc", help="Also add it to DVC, and push.")] = False,
    hub: Annotated[str | None, typer.Option(help="Also push it to this Hub repository.")] = None,
    gguf: Annotated[
        str | None, typer.Option(metavar="TYPE", help="Add model.gguf, such as q8_0.")
    ] = None,
    llama_cpp: Annotated[
        str | None, typer.Option(metavar="DIR", help="llama.cpp's source.")
    ] = None,
    trust_remote_code: Trust = False,
) -> None:
    """Write one folder that plain transformers loads, with any adapter merged."""
    settings = _given(name=model, dtype=dtype, trust_remote_code=trust_remote_code)
    where = _given(registry=registry, dvc=dvc, hub=hub, gguf=gguf, llama_cpp=llama_cpp)
    _run_job(_given(task="export", model=settings, export=where, output=to), None)


@app.command()
def chat(
    model: Annotated[str, typer.Argument(help="A Hub name, folder, run folder or checkpoint.")],
    against: Against = None,
    system: System = None,
    max_new_tokens: MaxNewTokens = None,
    temperature: Temperature = None,
    classify: Classify = False,
    overrides: Overrides = None,
) -> None:
    """Talk to a model. Each line of the terminal, or of a pipe, is a turn."""
    quiet_libraries()
    from determined_llm.cli.conversation import chat
    from determined_llm.local.run import checked_job, shortcut

    generation = _given(system=system, max_new_tokens=max_new_tokens, temperature=temperature)
    job = _given(
        task="infer", model=model, input="-", generation=generation | _given(choices=classify)
    )
    chat(checked_job(shortcut(job, overrides or []), 1), against)


@app.command()
def compare(
    runs: Annotated[
        list[Path], typer.Argument(metavar="RUN...", help="Run folders, or folders of scores.")
    ],
    out: Annotated[Path, typer.Option(help="The page to write.")] = Path("compare.html"),
) -> None:
    """Set runs side by side: the settings that differ, and the results."""
    from determined_llm.records import comparison

    comparison.compare(runs, out)
    log.info("The page is %s", out)


@app.command()
def cache(
    prune: Annotated[
        bool, typer.Option("--prune", help="Remove what no running job uses.")
    ] = False,
    keep_gb: Annotated[
        float, typer.Option(min=0, help="When pruning, keep so much of the newest.")
    ] = 0,
    folder: Annotated[
        str | None, typer.Option(help="A job's `data.cache`, if it names one.")
    ] = None,
) -> None:
    """List or prune the cache of tokens and downloads."""
    from determined_llm.data import cache_entries
    from determined_llm.data.digests import cache_folder

    if keep_gb and not prune:
        raise UserError("--keep-gb: nothing is removed without --prune. Add that.")
    if prune:
        removed = cache_entries.prune(
            cache_entries.list_entries(cache_folder(folder)), keep_gb * 1e9
        )
        freed = sum(each.size for each in removed) / 1e9
        print(f"Removed {len(removed):,} entries, of {freed:.3f} GB.")
    cache_entries.print_entries(cache_folder(folder))


@tokenizer_app.command("train")
def train_tokenizer(
    data: Annotated[list[str], typer.Option(help="A file, folder, glob or Hub data set.")],
    vocab_size: Annotated[int, typer.Option(min=300, help="The number of tokens.")],
    out: OutFolder,
    algorithm: Annotated[
        Algorithm, typer.Option(help="Byte-level BPE, or unigram.")
    ] = Algorithm.BPE,
) -> None:
    """Train a tokenizer."""
    from determined_llm.config.validation import validate_job
    from determined_llm.tasks import tokenizer

    settings = {"algorithm": algorithm.value, "vocab_size": vocab_size}
    job = validate_job({"task": "tokenizer", "data": {"train": data}, "tokenizer": settings}, {}, 1)
    tokenizer.write_folder(out, lambda: tokenizer.build(job))


@tokenizer_app.command("merge")
def merge_tokenizers(
    base: Annotated[str, typer.Argument(help="A model or tokenizer, whose ids are kept.")],
    extra: Annotated[str, typer.Argument(help="A tokenizer trained on the new language.")],
    out: OutFolder,
) -> None:
    """Add one tokenizer's vocabulary to another's."""
    from determined_llm.tasks import tokenizer

    tokenizer.write_folder(out, lambda: tokenizer.merge(base, extra))


def main() -> None:
    tune_allocator()
    if isinstance(sys.stdout, io.TextIOWrapper):  # Its encoding may lack a row's characters.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with outages.recognizing():
            app(prog_name="detllm")
    except UserError as error:
        log.error("error: %s", error)
        sys.exit(EXIT_USER_ERROR)
    except BrokenPipeError:  # The reader, `head` for example, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())

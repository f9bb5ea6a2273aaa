"""The config sections `generation`, `evaluation` and `export`, and their validation.

A row is one record of the input data, and an answer is the completion that is generated for it.
"""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, Protocol

from pydantic import Field, SerializerFunctionWrapHandler, model_serializer, model_validator

from determined_llm.config.data import TEMPLATE_KEYS, Source
from determined_llm.config.engines import EngineConfig
from determined_llm.config.fields import Count, Names, Section, SpecialTokens
from determined_llm.config.tasks import TaskSpec

ROLES_BESIDE_A_TEMPLATE = {"completion", "system", "chosen", "rejected", "image"}
"""The roles that an input's columns may still have if a prompt template makes the prompt."""
PERPLEXITY_KEYS = {"system", "prompt_template", *TEMPLATE_KEYS}
"""The keys of `generation` that perplexity reads too, since they shape the text that is scored."""

TOOL_CHOICES = ("auto", "required", "none")
"""The values of `generation.tool_choice` that are not the name of a tool."""

_PROMPT_KEYS = {"chat", *PERPLEXITY_KEYS}
_ALWAYS_DUMPED = (
    "max_new_tokens", "temperature", "top_p", "top_k", "seed", "stop", "prompt_template", "chat",
)  # fmt: skip
_GENERATION = "hyperparameters.generation"
_EVALUATION = "hyperparameters.evaluation"
_OUTPUT_SUFFIXES = (".jsonl", ".csv", ".parquet")


class Generation(Section):
    """How rows become prompts, and how answers to the prompts are generated."""

    max_new_tokens: Count = 256
    """The maximum number of tokens to generate for one answer."""
    temperature: float = Field(default=0.0, ge=0)
    """At 0 the likeliest token is always taken. Above 0 tokens are sampled, and higher values give
    more varied answers."""
    top_p: float = Field(default=1.0, gt=0, le=1)
    """Sample only among the likeliest tokens whose probabilities add up to this share."""
    top_k: Count | None = None
    """Sample only among this many of the likeliest tokens. By default there is no limit."""
    min_p: float = Field(default=0.0, ge=0, le=1)
    """Sample only among the tokens that have at least this share of the likeliest token's
    probability."""
    repetition_penalty: float = Field(default=1.0, gt=0)
    """A value over 1 makes tokens less likely if they already occur in the prompt or the answer, as
    in transformers."""
    n: Count = 1
    """Sample this many answers for each row. If it is above 1, they are listed in the output column
    `completions`, and `evaluate` also reports `NAME_pass@N` and `NAME_maj@N`."""
    seed: int = 0
    """The sampling seed. A row's random numbers depend only on this seed and the row's index."""
    stop: Names = []
    """Stop strings. An answer ends at the first one that occurs, and does not include it."""
    choices: Literal[True] | str | Annotated[Names, Field(min_length=2)] | None = None
    """Answer with the likeliest of some fixed texts, and give the probability of each. Write a
    list, a file with one text to a line, or `true` for the labels that the model was trained on."""
    json_schema: str | dict[str, Any] | None = None
    """Every finished answer follows this JSON Schema. Write the schema itself, or name its file."""
    tool_choice: str = Field(default="auto", min_length=1)
    """With `auto` the model decides whether to call a row's tools, and with `none` it calls none.
    With `required` it calls one or more, and with a tool's name it calls that one, and then the
    arguments follow the tool's schema."""
    logprobs: bool = False
    """Add the column `logprob`, with the sum of the log-probabilities of an answer's tokens."""
    system: str | None = None
    """Rows that have no system prompt get this one. By default it is the one that was saved with
    the model."""
    prompt_template: str | None = None
    """A template that builds the prompt from a row's columns, as in `Translate: {sentence}`. By
    default the template that was saved with the model is used. For `curate` without a model, give
    the one that training will use."""
    chat: bool | None = None
    """Whether to apply the chat template to a plain prompt. By default it is applied if the model
    has one."""
    template_arguments: dict[str, Any] | None = None
    """These variables are passed to the chat template, and override those that the model was
    trained with."""
    special_tokens: SpecialTokens | None = None
    """How to tokenize a special token's string inside a prompt. The value `text` treats it as
    ordinary characters, and the value `parse` turns it into the special token. The default is the
    setting that the model was trained with, or else `text`."""

    @model_validator(mode="before")
    @classmethod
    def _with_n_restored(cls, given: object) -> object:
        """Undo what Determined's master does to the key `n`, which in its YAML 1.1 means false."""
        if not (isinstance(given, dict) and "false" in given):
            return given
        others = {key: value for key, value in given.items() if key != "false"}
        return others | {"n": given["false"]}

    @property
    def allows_calls(self) -> bool:
        """Return whether an answer may call tools. One that follows `json_schema` may not."""
        return self.json_schema is None and self.tool_choice != "none"

    @property
    def forces_call(self) -> bool:
        """Return whether `tool_choice` is `required` or the name of a tool."""
        return self.tool_choice not in ("auto", "none")

    @model_serializer(mode="wrap")
    def _without_newer_keys_at_default(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """Serialize the keys in `_ALWAYS_DUMPED`, and others only if they differ from the default.

        Saved answers are matched to a job by this dump. Older releases wrote only the keys in
        `_ALWAYS_DUMPED`, and their answers must still match.
        """
        fields = type(self).model_fields
        return {
            key: value
            for key, value in dump(self).items()
            if key in _ALWAYS_DUMPED or value != fields[key].default
        }


class Judge(Section):
    """An LLM judge that grades each answer from 1 to 5. The metric `judge` rescales that to 0-1."""

    model: str = Field(min_length=1)
    """The model that grades, named as in `model.name`."""
    rubric: str = Field(min_length=1)
    """This text tells the judge what a good answer is."""
    engine: EngineConfig = EngineConfig()
    """The engine that runs the judge. It takes the same keys as the job's `engine`."""


class Evaluation(Section):
    """What is scored. In a training job, only `metrics` and `rows` apply."""

    metrics: Names = []
    """These metrics score generated answers: `labels`, `json`, `tool_calls`, `numeric_match`,
    `math`, `exact_match`, `token_f1`, `rouge`, your function as `FILE.py:NAME`, or a module of the
    `evaluate` library."""
    judge: Judge | None = None
    """A second model grades the answers by a rubric."""
    perplexity: bool | None = None
    """Whether to score the perplexity of `input`. By default it is scored, except with a server or
    vLLM, or if answers are generated from a `generation.prompt_template`."""
    rows: Count | None = None
    """Score only this many rows, from the start. By default `evaluate` scores all rows, and
    training scores 64 rows of the first validation set."""
    window: Annotated[Count, Field(ge=2)] | None = None
    """Perplexity is scored in windows of this many tokens. By default it is the model's limit, but
    at most 2,048."""
    stride: Count | None = None
    """Each perplexity window begins this many tokens after the one before. By default it equals
    `window`."""
    worst: Count | None = None
    """List this many rows, those with the highest loss, with their numbers and texts."""
    lm_eval: Names = []
    """Also run these tasks of lm-eval, each given by its name or its YAML file."""
    against: str | None = None
    """Also score this second model, and compare the two. The value `base` means the model that
    training started from."""

    @property
    def needs_answers(self) -> bool:
        """Return whether answers must be generated, for a metric or for the judge."""
        return bool(self.metrics or self.judge)


class Export(Section):
    """What an export holds, and where it goes besides `output`."""

    registry: str | None = Field(default=None, min_length=1)
    """Add the export as a new version of this model in Determined's model registry."""
    dvc: bool = False
    """Add the export to the DVC project that `output` lies in, and push it to the default
    remote."""
    hub: str | None = Field(default=None, min_length=1)
    """Push the export to this repository on the Hub. The repository must be private or new, unless
    `public` is true."""
    public: bool = False
    """With `hub`, allow pushing to a public repository, and make a new repository public."""
    gguf: str | None = Field(default=None, pattern=r"^[A-Za-z]\w+$")
    """Add `model.gguf` of this type, such as `q8_0` or `q4_k_m`, and a `Modelfile` for Ollama."""
    llama_cpp: str | None = None
    """With `gguf`, this is the folder of llama.cpp's source. By default it is `$LLAMA_CPP`."""


class JobForInference(Protocol):
    """The parts of a `Job` that `problems` reads. `Job` documents them."""

    task: str
    input: Source | None
    output: str | None
    generation: Generation
    engine: EngineConfig
    evaluation: Evaluation
    export: Export

    @property
    def spec(self) -> TaskSpec:
        """The description of the job's task, which is its entry in `TASKS`."""

    @property
    def generates(self) -> bool:
        """Whether the job generates answers to be written out or scored."""

    @property
    def scores_perplexity(self) -> bool:
        """Whether an evaluation computes perplexity: `evaluation.perplexity`, or its default."""


def problems(job: JobForInference) -> Iterator[str]:
    """Validate `generation`, `evaluation` and `export`, and yield a message for each mistake.

    A mistake is a setting that conflicts with another, or that the job would never read. `input`
    and `output` are checked too, as far as generation and evaluation use them.
    """
    yield from _sampling_problems(job)
    yield from _prompt_problems(job)
    yield from _unread_evaluation_settings(job)
    if job.task == "evaluate":
        yield from _evaluate_task_problems(job)
    if job.export.public and not job.export.hub:
        yield "hyperparameters.export.public: only `hub` uses it. Add that."
    if job.export.llama_cpp and not job.export.gguf:
        yield "hyperparameters.export.llama_cpp: only `gguf` uses it. Add that."
    if job.input and job.input.weight is not None:
        yield "hyperparameters.input.weight: there is one input, and it is read once. Remove it."
    if job.task == "infer" and job.output and not job.output.endswith(_OUTPUT_SUFFIXES):
        kinds = "a .jsonl, .csv or .parquet file"
        yield f"hyperparameters.output: expected {kinds}, got {job.output!r}."


def _sampling_problems(job: JobForInference) -> Iterator[str]:
    """Yield an error message for each decoding setting that would be ignored or cannot work."""
    generation = job.generation
    given = generation.model_fields_set
    if generation.choices:
        for key in sorted(given - {"choices", "logprobs", *_PROMPT_KEYS}):
            yield f"{_GENERATION}.{key}: `choices` are scored, and nothing is generated. Remove it."
        if job.engine.spec.is_remote:
            yield (
                f"{_GENERATION}.choices: a server does not score them. Use the local engine, or a "
                "`json_schema` with an `enum`."
            )
    elif generation.temperature == 0:
        sampling_keys = {"top_p", "top_k", "min_p", "seed"}
        if generation.n > 1:
            sampling_keys.add("n")
        for key in sorted(given & sampling_keys):
            yield f"{_GENERATION}.{key}: greedy answers ignore it. Set `temperature`."
    if generation.json_schema is not None and generation.stop:
        yield f"{_GENERATION}.stop: it would cut the JSON short. Remove it."
    if generation.forces_call and generation.stop:
        yield f"{_GENERATION}.stop: it would cut the calls of `tool_choice` short. Remove it."
    if generation.forces_call and generation.json_schema is not None:
        yield f"{_GENERATION}.json_schema: `tool_choice` asks for calls instead. Remove either."
    if job.spec.method and generation.tool_choice != "auto":
        yield f"{_GENERATION}.tool_choice: training scores the model's own choice. Remove it."
    if job.spec.method and generation.n > 1:
        yield f"{_GENERATION}.n: training scores one answer to a row. Remove it, or use `evaluate`."
    if job.spec.method and generation.logprobs:
        yield f"{_GENERATION}.logprobs: training keeps no answers. Remove it."


def _prompt_problems(job: JobForInference) -> Iterator[str]:
    """Yield an error message for each prompt setting or input column that would be ignored."""
    generation = job.generation
    given = generation.model_fields_set
    for key in sorted(given & {"system", *TEMPLATE_KEYS}):
        path = f"{_GENERATION}.{key}"
        if job.spec.method:
            yield f"{path}: training uses its own prompts. Set `data.{key}` instead."
        elif generation.chat is False:
            yield f"{path}: `chat: false` uses no chat template. Remove one of the two."
        elif key == "special_tokens" and not job.engine.renders_prompts:
            yield f"{path}: the server tokenizes the prompts. Remove it."
    if job.spec.method:
        for key in sorted(given & {"prompt_template", "chat"}):
            yield f"{_GENERATION}.{key}: training uses its own prompts. Remove it."
    roles = set(job.input.columns or {}) if job.input else set()
    if generation.prompt_template and roles - ROLES_BESIDE_A_TEMPLATE:
        yield "hyperparameters.input.columns: with a template, name only `completion` and `image`."
    for role in sorted(roles & {"label", "margin"}):
        yield f"hyperparameters.input.columns.{role}: only training reads it. Remove it."


def _unread_evaluation_settings(job: JobForInference) -> Iterator[str]:
    evaluation = job.evaluation
    # Some keys of `generation` have an effect even if no answers are generated.
    read_without_answers = set(PERPLEXITY_KEYS) if job.scores_perplexity else set()
    if evaluation.lm_eval:
        read_without_answers.add("chat")
        if job.generation.chat:
            read_without_answers.add("template_arguments")
    is_unread = not job.generates and job.task != "curate"  # That task names its own remedy.
    if is_unread and job.generation.model_fields_set - read_without_answers:
        yield f"{_GENERATION}: nothing is generated. Add `{_EVALUATION}.metrics`."
    if job.spec.method:
        read_in_training = {"metrics", "rows"} if evaluation.metrics else {"metrics"}
        for key in sorted(evaluation.model_fields_set - read_in_training):
            yield (
                f"{_EVALUATION}.{key}: training computes only `metrics`, on `rows` rows. Remove it."
            )


def _evaluate_task_problems(job: JobForInference) -> Iterator[str]:
    """Yield an error message if `evaluate` has nothing to score, or cannot apply a setting."""
    evaluation = job.evaluation
    needs_answers = job.generates
    sets_windows = bool(evaluation.model_fields_set & {"window", "stride"})
    needs_input = needs_answers or evaluation.perplexity or not evaluation.lm_eval
    if needs_input and not job.input:
        yield "hyperparameters.input: there is nothing to score. Name a file."
    is_only_lm_eval = evaluation.lm_eval and not job.input
    if evaluation.perplexity is False and not needs_answers and not is_only_lm_eval:
        yield f"{_EVALUATION}.perplexity: nothing else scores the input. Add `metrics`."
    if sets_windows and not job.scores_perplexity:
        yield (
            f"{_EVALUATION}: `window` and `stride` serve perplexity, which is not scored. "
            "Remove them."
        )
    if evaluation.worst and not job.scores_perplexity:
        yield (
            f"{_EVALUATION}.worst: it ranks rows by their loss, and perplexity is not scored. "
            "Remove it, or set `evaluation.perplexity: true`."
        )
    if job.engine.batch_size and not (needs_answers or evaluation.lm_eval):
        yield "hyperparameters.engine.batch_size: perplexity does not use it. Remove it."
    needs_logits = evaluation.lm_eval or evaluation.perplexity or sets_windows or not needs_answers
    if job.engine.spec.is_remote and needs_logits:
        yield "hyperparameters.engine.name: a server gives only answers. Score with `metrics`."

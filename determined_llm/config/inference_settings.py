"""The sections of a job that put a trained model to use."""

from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import (
    Field,
    SerializerFunctionWrapHandler,
    model_serializer,
)

from determined_llm.config.engines import ENGINES, EngineSpec
from determined_llm.config.fields import Count, Names, Section, SpecialTokens

if TYPE_CHECKING:
    EngineName = str
else:
    EngineName = Literal[*ENGINES]
_FIRST_KEYS = (
    "max_new_tokens", "temperature", "top_p", "top_k", "seed", "stop", "prompt_template", "chat",
)  # fmt: skip


class Export(Section):
    """What an export holds, and where it goes besides `output`."""

    registry: str | None = Field(default=None, min_length=1)
    """A name in Determined's model registry, which gains a version."""
    dvc: bool = False
    """Add it to the DVC project that `output` lies in, and push it to the default remote."""
    hub: str | None = Field(default=None, min_length=1)
    """A repository on the Hub. It must be private or new, unless `public` is true."""
    public: bool = False
    """For `hub`: push to a public repository too, and make a new one public."""
    gguf: str | None = Field(default=None, pattern=r"^[A-Za-z]\w+$")
    """Add `model.gguf` of this type, such as `q8_0` or `q4_k_m`, and a `Modelfile` for Ollama."""
    llama_cpp: str | None = None
    """For `gguf`: the folder of llama.cpp's source. By default `$LLAMA_CPP`."""


class Generation(Section):
    """How rows become prompts, and prompts answers."""

    max_new_tokens: Count = 256
    """The longest answer."""
    temperature: float = Field(default=0.0, ge=0)
    """0 is greedy."""
    top_p: float = Field(default=1.0, gt=0, le=1)
    """Sample among the likeliest tokens that make up this share."""
    top_k: Count | None = None
    """Sample among this many of the likeliest tokens."""
    min_p: float = Field(default=0.0, ge=0, le=1)
    """Sample among the tokens that have at least this share of the likeliest one's probability."""
    repetition_penalty: float = Field(default=1.0, gt=0)
    """Over 1, it lowers the tokens that the prompt or the answer holds, as in transformers."""
    n: Count = 1
    """Sampled answers for each row, listed in `completions`."""
    seed: int = 0
    """A row's random numbers follow from this and the row's number."""
    stop: Names = []
    """Texts that end an answer, and are cut from it."""
    choices: Literal[True] | str | Annotated[Names, Field(min_length=2)] | None = None
    """Answer with the likeliest of these, and give each one's probability. A list, a file with one
    to a line, or `true` for the labels that the model was trained on."""
    json_schema: str | dict[str, Any] | None = None
    """A JSON Schema, or its file. Every finished answer follows it."""
    logprobs: bool = False
    """Add `logprob`, the sum of the log-probabilities of an answer's tokens."""
    system: str | None = None
    """The system prompt of rows that have none. By default the model's own."""
    prompt_template: str | None = None
    """Makes the prompt from a row's columns, as in `Translate: {sentence}`. By default the model's
    own."""
    chat: bool | None = None
    """Whether a plain prompt is put in the chat template. By default, if the model has one."""
    template_arguments: dict[str, Any] | None = None
    """The chat template's switches, over those that the model was trained with."""
    special_tokens: SpecialTokens | None = None
    """As `data.special_tokens`. By default what the model was trained with, else `text`."""

    @model_serializer(mode="wrap")
    def _without_unset_later_keys(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """Stored inference parts are known by these settings, and older ones lack these keys."""
        fields = type(self).model_fields
        return {k: v for k, v in dump(self).items() if k in _FIRST_KEYS or v != fields[k].default}


class EngineConfig(Section):
    """What generates."""

    name: EngineName = "local"
    """A model on each slot, one model split over all slots, an OpenAI-compatible server, or a vLLM
    server that the job starts."""
    batch_size: Count | None = None
    """Rows in progress on each engine. By default 64 on a CPU, 1024 on a GPU, 16 for a server,
    256 for vLLM."""
    url: str | None = None
    """The server's address, such as `http://localhost:8000/v1`."""
    key_variable: str | None = None
    """The environment variable that holds the server's key."""
    retries: int = Field(default=5, ge=0)
    """How often a request is sent again to a server that is busy or away."""
    server_errors: Literal["stop", "record"] = "stop"
    """For a row that still gets a 500 after its retries: end the job so that it can resume, or
    write an error row."""
    command: str = Field(default="vllm", min_length=1)
    """vLLM's program, in an environment of its own."""
    arguments: list[str] = []
    """More arguments for `vllm serve`, such as `[--max-model-len, "8192"]`."""
    tensor_parallel: bool = False
    """Start one vLLM server over all slots, and not one on each."""

    @property
    def spec(self) -> EngineSpec:
        return ENGINES[self.name]


class Judge(Section):
    """A model that grades each answer from 1 to 5. The metric `judge` scales that from 0 to 1."""

    model: str = Field(min_length=1)
    """Named as in `model.name`."""
    rubric: str = Field(min_length=1)
    """What a good answer is."""
    engine: EngineConfig = EngineConfig()
    """What runs the judge, with the keys of `engine`."""


class Evaluation(Section):
    """What is scored. In a training job, only `metrics` and `rows` apply."""

    metrics: Names = []
    """On generated answers: `labels`, `json`, `numeric_match`, `math`, `exact_match`, `token_f1`,
    `rouge`, your own `FILE.py:NAME`, or an `evaluate` module."""
    judge: Judge | None = None
    """`{model, rubric, engine}`: a model that grades the answers."""
    perplexity: bool | None = None
    """Whether to score it. By default yes, except beside a server or a job's own template."""
    rows: Count | None = None
    """Score only the first rows. During training, 64 of the first validation set by default."""
    window: Annotated[Count, Field(ge=2)] | None = None
    """Tokens in a perplexity window. By default the model's limit, at most 2,048."""
    stride: Count | None = None
    """Tokens from one window to the next. By default the window."""
    lm_eval: Names = []
    """Tasks of lm-eval, by name or by YAML file."""
    against: str | None = None
    """A second model to score, or `base` for the one that training began with."""

    @property
    def needs_answers(self) -> bool:
        return bool(self.metrics or self.judge)

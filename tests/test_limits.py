"""Input that is too large is refused or dropped, under a cap on memory and on processor time."""

import gzip
import resource
import time

import psutil
import pytest

from determined_llm.config.data import Data, Source
from determined_llm.config.experiment import load_experiment
from determined_llm.config.inference import Generation
from determined_llm.config.model import ModelConfig, Tokenizer
from determined_llm.config.search import SearchSpace
from determined_llm.data.reading.long_texts import shorten
from determined_llm.data.reading.sources import open_source
from determined_llm.evaluation.perplexity import Documents
from determined_llm.inference.inputs import Input
from determined_llm.models.loading import ModelSpec
from determined_llm.tokenizer.training import train_tokenizer
from determined_llm.utils.errors import UserError
from tests.support import tiny
from tests.support.data import prepared
from tests.support.processes import Process, detllm

_MEGABYTES = 700
_SECONDS = 60


def _run_capped(work, *arguments):
    held = psutil.Process().memory_info().data
    resource.setrlimit(resource.RLIMIT_DATA, (held + _MEGABYTES * 2**20,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (int(time.process_time()) + _SECONDS,) * 2)
    try:
        print(work(*arguments))
    except UserError as error:
        print(error)


def capped(work, *arguments):
    """What it returns, or its refusal. One thread, as each takes memory for its stack."""
    env = {"RAYON_NUM_THREADS": "1"}
    return Process(_run_capped, work, *arguments, env=env).wait().ok().stdout


def train_on(path, task="sft", overlong="drop"):
    (source,) = prepared(tiny.tokenizer(), path, task, 64, overlong=overlong).train
    return len(source.part), source.account["counts"]


def list_problems(path):
    rows = Input(Source(path=str(path)), Generation(), chat=True, whole_bodies=False)
    return [request.problem for request in rows.requests(lambda _: True)]


def read_whole(path):
    return list(open_source(Source(path=str(path)), "input", "test").whole_texts())


def list_documents(path, model_dir):
    spec = ModelSpec.of(ModelConfig(name=str(model_dir)))
    return list(Documents(Source(path=str(path)), spec, None, Generation()))


@pytest.fixture(scope="module")
def long_row(tmp_path_factory):
    rows = [{"prompt": "my lamp " * 2_000_000, "completion": "a"}, *tiny.rows(1)]
    return tiny.write_jsonl(tmp_path_factory.mktemp("long") / "a.jsonl", rows)


def train_tokenizer_on(path):
    return len(train_tokenizer(Data(train=str(path)), Tokenizer(vocab_size=300)))


def test_a_tokenizer_learns_from_a_huge_row_in_pieces(long_row):
    assert 256 < int(capped(train_tokenizer_on, long_row)) <= 300


def test_a_row_of_16_million_characters_is_dropped_cheaply(long_row, model_dir):
    outcome = capped(train_on, long_row)
    assert outcome.startswith("(1, ") and "'overlong': 1" in outcome
    assert "data.max_length is 64" in capped(train_on, long_row, "sft", "error")
    assert "tokenized at once. Split the row.', None]" in capped(list_problems, long_row)
    assert "line 1: its text is longer than" in capped(list_documents, long_row, model_dir)


@pytest.mark.slow
def test_a_text_of_16_million_characters_is_pretrained_on_whole(tmp_path, tokenizer):
    words = " quite extraordinarily" * 1000
    path = tiny.write_jsonl(tmp_path / "a.jsonl", [{"text": words * 730}])
    tokens = 730 * len(tokenizer(words)["input_ids"]) + 1
    blocks = tokens // 64 + (tokens % 64 > 1)  # A lone token has nothing to predict.
    assert capped(train_on, path, "pretrain").startswith(f"({blocks}, ")


def test_shortening_keeps_the_tokens_that_count(tokenizer):
    def tokenize(text):
        return tokenizer(text, verbose=False)["input_ids"]

    text = "".join(row["prompt"] for row in tiny.rows(50)) * 200
    opening = shorten(text, 1000, tokenize, "f")
    assert len(opening) < len(text) and tokenize(opening)[:1001] == tokenize(text)[:1001]
    sparse = "a" + " " * 300_000
    assert shorten(sparse, 1000, str.split, "f") == sparse


@pytest.mark.parametrize(
    ("name", "opening", "work"),
    [
        ("a.txt.gz", "", list_problems),
        ("a.txt.gz", "", read_whole),
        ("a.txt.gz", "", train_on),
        ("a.csv.gz", "prompt\n", list_problems),
        ("a.jsonl.gz", '{"prompt": "', list_problems),
    ],
)
def test_an_endless_line_is_refused(tmp_path, name, opening, work):
    eight_gigabytes = gzip.compress(b"x" * 2**23) * 1024
    (tmp_path / name).write_bytes(gzip.compress(opening.encode()) + eight_gigabytes)
    assert "33,554,432 characters" in capped(work, tmp_path / name)


def multiplied(first, form):
    lines = [f"a{n}: &a{n} " + form.format(", ".join([f"*a{n - 1}"] * 9)) for n in range(1, 12)]
    return "\n".join([f"a0: &a0 {first}", *lines])


YAML = {
    "loop": ("hyperparameters: &a {lora: *a}", "line 1: the alias *a is inside itself"),
    "lists": (multiplied("[x]", "[{}]"), "over 100,000 values"),
    "merges": (multiplied("{x: 1}", "{{<<: [{}]}}"), "over 100,000 values"),
    "texts": (multiplied("x" * 20_000, "[{}]"), "line 4: with its aliases written out"),
    "brackets": ("a: " + "[" * 100_000, "deeper than 64 levels"),
    "indents": ("".join(f"{' ' * n}a:\n" for n in range(900)), "line 65: it nests deeper"),
    "chain": (
        "a0: &a0 x\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(900)),
        "deeper than 64 levels",
    ),
    "size": ("# " + "x" * 2**23, "longer than 4,194,304"),
}


@pytest.mark.parametrize("name", YAML)
def test_yaml_that_loops_multiplies_or_nests_is_refused(tmp_path, name):
    text, phrase = YAML[name]
    (tmp_path / "job.yaml").write_text(text)
    assert phrase in capped(load_experiment, tmp_path / "job.yaml")


@pytest.mark.parametrize(("axes", "count"), [(8, 10), (1, 10**8)])
def test_a_grid_of_100_million_trials_is_refused(axes, count):
    axis = {"type": "double", "minval": 0, "maxval": 1, "count": count}
    space = {f"x{n}": axis for n in range(axes)}
    assert "100,000,000 trials are more than" in capped(SearchSpace.parse, space, True)


def test_check_prints_the_number_of_trials(tmp_path, model_dir):
    file = tiny.write_experiment(tmp_path / "job.yaml", tiny.job(tmp_path, model_dir))
    command = ("check", file, "--local", "--config", "searcher.metric=eval_loss")
    command += ("--config", "training.warmup_steps={type: int, minval: 0, maxval: 2, count: 9}")
    grid = detllm(*command, "--config", "searcher.name=grid").ok()
    assert "The search has 3 trials." in grid.stdout
    many = ("--config", "searcher.name=random", "--config", "searcher.max_trials=100000000")
    detllm(*command, *many).refused("searcher.max_trials: 100,000,000 trials")

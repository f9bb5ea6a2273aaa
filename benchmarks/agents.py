"""A GRPO step with a tool: `detllm run` beside TRL, and the time that a slow tool adds.

TRL reads no calls in SmolLM2's chat template, and that model makes none. So the model first gets
Qwen2.5's template, and a few examples. It learns to look up an item of its own choice, so that a
group's episodes differ, as in real training, and yet have the same length.
"""

import functools
import importlib.util
import random
import statistics
import tempfile
from pathlib import Path

import transformers
import typer
from transformers.utils import get_json_schema

from benchmarks.agent_tools import SLEEP_SECONDS, stock
from benchmarks.compare import (
    RESULTS,
    Disagreement,
    Peer,
    Rounds,
    compare,
    like_lengths,
    spread,
    start_imports,
)
from benchmarks.measure import Measured, measure_job, measure_work
from benchmarks.results import record
from benchmarks.training import MODEL, at_batch_sizes, job_of, written
from determined_llm.records.run_folder import RunFolder

EPISODE_TOKENS = 96
EPISODES_FOR_A_ROW = 8
_EXAMPLES = 24
_TOOLS = Path(__file__).with_name("agent_tools.py")


def prompt_for(shelf: int) -> list[dict]:
    """Return the turns that an episode begins with."""
    return [
        {"role": "system", "content": "You keep a shop."},
        {"role": "user", "content": f"Count any item on shelf {shelf}."},
    ]


def example_for(item: int) -> dict:
    """Return a whole episode to learn from."""
    call = {"type": "function", "function": {"name": "stock", "arguments": {"item": item}}}
    replies = [
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "name": "stock", "content": str(stock(item))},
        {"role": "assistant", "content": f"Of item {item} there are {stock(item)} in stock."},
    ]
    return {"messages": prompt_for(item % 7) + replies, "tools": [get_json_schema(stock)]}


def tuned(model: str, folder: Path) -> str:
    """Teach the model to call the tool in Qwen2.5's template, and return the merged model."""
    trl = importlib.util.find_spec("trl")
    assert trl and trl.origin
    template = Path(trl.origin).with_name("chat_templates") / "qwen2_5.jinja"
    items = random.Random(0).sample(range(1000, 10000), _EXAMPLES)
    rows = written([example_for(item) for item in items], folder / "rows")
    job = job_of("sft", model, rows, lora={"r": 16, "lora_alpha": 32}, global_batch_size=2)
    job["data"] |= {"chat_template": str(template), "max_length": 1024}
    job["training"]["learning_rate"] = 1e-3
    measure_job(job, folder / "job", by=measure_work)
    merged = folder / "model"
    words = ("export", folder / "job/run", "--to", merged, "--dtype", "float32")
    measure_work("-m", "determined_llm", *words)
    # TRL knows a template only by its exact text, to which training has added.
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    tokenizer.chat_template = template.read_text()
    tokenizer.save_pretrained(folder / "plain")
    for path in merged.glob("*.safetensors"):
        path.rename(folder / "plain" / path.name)
    for name in ("config.json", "generation_config.json"):
        (merged / name).rename(folder / "plain" / name)
    return str(folder / "plain")


def ours(model: str, tool: str, rows: list[dict], folder: Path) -> tuple[Measured, list[float]]:
    """Take one step on all the rows. The result is the mean length, and the calls per episode."""
    job = job_of(
        "grpo",
        model,
        written(rows, folder),
        lora={"r": 16},
        global_batch_size=len(rows),
        agent={"tools": [f"{_TOOLS}:{tool}"], "max_turns": 2},
        grpo={"num_generations": EPISODES_FOR_A_ROW, "max_completion_length": EPISODE_TOKENS},
        rewards={"own": {"function": f"{_TOOLS}:by_place"}},
    )
    job["data"]["max_length"] = 1024
    measured = measure_job(job, folder / "job", by=measure_work)
    (step,) = RunFolder(folder / "job/run").read_metrics()
    names = ("completions/mean_length", "tools/call_frequency")
    return measured, [step["metrics"][name] for name in names]


def like_episodes(our_result: list[float], their_result: list[float]) -> str:
    """Compare the sampled tokens and the calls of an episode."""
    calls = f"{our_result[1]:.2f} and {their_result[1]:.2f} calls"
    if min(our_result[1], their_result[1]) < 0.8:
        raise Disagreement(f"an episode made only {calls}")
    return f"{like_lengths(our_result[:1], their_result[:1])}, {calls}"


def measure_waiting(model: str, rows: list[dict], rounds: int, out: Path) -> None:
    """Print what a sleeping tool adds to the same step, as a share of all its sleeps in turn."""
    shares = []
    for _ in range(rounds):
        with tempfile.TemporaryDirectory() as scratch:
            quick, episodes = ours(model, "stock", rows, Path(scratch, "quick"))
            slow, slow_episodes = ours(model, "slow_stock", rows, Path(scratch, "slow"))
        if episodes != slow_episodes:
            raise SystemExit("The tool's time changed the episodes.")
        assert quick.work_seconds and slow.work_seconds
        in_turn = episodes[1] * EPISODES_FOR_A_ROW * len(rows) * SLEEP_SECONDS
        shares.append((slow.work_seconds - quick.work_seconds) / in_turn)
        seconds = {"quick": quick.work_seconds, "slow": slow.work_seconds, "in_turn": in_turn}
        record(out, {"benchmark": "agents, waiting"} | seconds)
        print(", ".join(f"{name} {value:.2f} s" for name, value in seconds.items()), flush=True)
    record(out, {"benchmark": "agents, waiting", "share": statistics.median(shares)})
    print(f"\nThe waiting adds {spread(shares)} of what the calls would take in turn.\n")


def main(model: str = MODEL, prompts: int = 2, rounds: Rounds = 3, out: Path = RESULTS) -> None:
    """Time a step of 8 episodes for each of so many prompts, with LoRA."""
    start_imports()
    rows = [{"prompt": prompt_for(shelf)} for shelf in range(2 * prompts)]
    with tempfile.TemporaryDirectory() as scratch:
        model = tuned(model, Path(scratch))
        # Twice the calls keep the machine's noise small beside their time.
        measure_waiting(model, rows, rounds, out)
        settings = at_batch_sizes((2, 4), "benchmarks.peer_agents", model, EPISODE_TOKENS)
        peers = [Peer("trl", "TRL", settings, like_episodes)]
        run = functools.partial(ours, model, "stock")
        compare("agents", run, peers, rows[:prompts], flops=0, rounds=rounds, chosen="", out=out)


if __name__ == "__main__":
    typer.run(main)

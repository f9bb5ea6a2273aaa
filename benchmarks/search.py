"""What ASHA saves and what it misses: each search beside its own points, all trained in full."""

import subprocess
import sys
import tempfile
from pathlib import Path

import transformers
import typer

from determined_llm.records.run_folder import RunFolder
from determined_llm.utils.trees import read_yaml, to_yaml

_STEPS = 64


def _detllm(*arguments: object) -> None:
    command = [sys.executable, "-m", "determined_llm", *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        sys.exit(result.stderr)


def _endings(config: dict, folder: Path, slots: int) -> list[tuple[int, float]]:
    """Each trial's last step and validation loss."""
    folder.with_suffix(".yaml").write_text(to_yaml(config))
    _detllm("run", folder.with_suffix(".yaml"), "--out", folder, "--slots", slots)
    trials = range(1, config["searcher"]["max_trials"] + 1)
    rows = [RunFolder(folder).trial(number).read_metrics()[-1] for number in trials]
    return [(row["step"], row["metrics"]["eval_loss"]) for row in rows]


def main(text: Path, seeds: int = 3, slots: int = 2) -> None:
    asha = read_yaml(Path("searchers/adaptive_asha.yaml"))["searcher"] | {"max_time": _STEPS}
    full = {"name": "random", "metric": "eval_loss", "max_trials": asha["max_trials"]}
    with tempfile.TemporaryDirectory() as scratch:
        model = Path(scratch, "model")
        _detllm("tokenizer", "train", "--data", text, "--vocab-size", 512, "--out", model)
        transformers.set_seed(0)
        shape = {"hidden_size": 48, "intermediate_size": 128, "num_attention_heads": 4}
        config = transformers.LlamaConfig(vocab_size=512, num_hidden_layers=2, **shape)
        transformers.LlamaForCausalLM(config).save_pretrained(model)
        job = {
            "task": "pretrain",
            "global_batch_size": 8,
            "model": str(model),
            "data": {"train": str(text), "max_length": 64, "holdout": 0.004, "cache": scratch},
            "training": {
                "learning_rate": {"type": "log", "base": 10, "minval": -4, "maxval": -1},
                "weight_decay": {"type": "double", "minval": 0, "maxval": 0.3},
                "max_steps": _STEPS,
                "save_steps": _STEPS,
            },
        }
        for seed in range(seeds):
            # The same seed draws the same points under either searcher.
            common = {"hyperparameters": job, "reproducibility": {"experiment_seed": seed}}
            searched = _endings(common | {"searcher": asha}, Path(scratch, f"asha{seed}"), slots)
            replayed = _endings(common | {"searcher": full}, Path(scratch, f"full{seed}"), slots)
            share = sum(step for step, _ in searched) / (len(searched) * _STEPS)
            found = min(loss for step, loss in searched if step == _STEPS)
            best = min(loss for _, loss in replayed)
            print(
                f"seed {seed}: {share:.0%} of the steps; winner {found:.4f}, "
                f"best point {best:.4f}, gap {found / best - 1:.1%}"
            )


if __name__ == "__main__":
    typer.run(main)

"""TRL's side of the benchmark `agents`. Prints the step's mean length and calls per episode."""

import json
import tempfile
from pathlib import Path

import datasets
import torch
import transformers
import trl
import typer
from peft import LoraConfig

from benchmarks.agent_tools import by_place, stock


def main(rows_file: Path, name: str, episode_tokens: int, micro_batch: int = 8) -> None:
    """Take one step on 8 episodes for each row, of at most two replies."""
    rows = [json.loads(line) for line in rows_file.read_text().splitlines()]
    on_gpu = torch.cuda.is_available()
    transformers.set_seed(42)
    dtype = torch.bfloat16 if on_gpu else torch.float32
    with tempfile.TemporaryDirectory() as folder:
        args = trl.GRPOConfig(
            output_dir=folder,
            use_cpu=not on_gpu,
            bf16=on_gpu,
            per_device_train_batch_size=micro_batch,
            gradient_accumulation_steps=8 * len(rows) // micro_batch,
            max_completion_length=episode_tokens,
            max_tool_calling_iterations=1,
            learning_rate=2e-4,
            max_steps=1,
            logging_steps=1,
            save_strategy="no",
            disable_tqdm=True,
            activation_checkpointing=False,
        )
        trainer = trl.GRPOTrainer(
            transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype),
            by_place,
            args,
            datasets.Dataset.from_list(rows),
            processing_class=transformers.AutoTokenizer.from_pretrained(name),
            peft_config=LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM"),
            tools=[stock],
        )
        trainer.train()
    step = trainer.state.log_history[0]
    print(json.dumps([step["completions/mean_length"], step["tools/call_frequency"]]))


if __name__ == "__main__":
    typer.run(main)

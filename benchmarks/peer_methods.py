"""TRL's side of the methods' benchmarks. Prints each step's loss, or its answers' length."""

import json
import tempfile
from pathlib import Path

import datasets
import torch
import transformers
import trl
import typer
from peft import LoraConfig

from benchmarks.rewards import characters


def main(
    rows_file: Path, task: str, name: str, teacher: str, answer_tokens: int, micro_batch: int = 8
) -> None:
    """Train on steps of 8 rows, or for GRPO of 8 answers to each of 4 prompts."""
    rows = [json.loads(line) for line in rows_file.read_text().splitlines()]
    on_gpu, is_reward = torch.cuda.is_available(), task == "reward"
    transformers.set_seed(42)
    dtype = torch.bfloat16 if on_gpu else torch.float32
    if is_reward:
        model = transformers.AutoModelForSequenceClassification.from_pretrained(
            name, dtype=dtype, num_labels=1
        )
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    kind = "SEQ_CLS" if is_reward else "CAUSAL_LM"
    parts = {
        "train_dataset": datasets.Dataset.from_list(rows),
        "processing_class": transformers.AutoTokenizer.from_pretrained(name),
        "peft_config": LoraConfig(r=16, target_modules="all-linear", task_type=kind),
    }
    with tempfile.TemporaryDirectory() as folder:
        settings = {
            "output_dir": folder,
            "use_cpu": not on_gpu,
            "bf16": on_gpu,
            "per_device_train_batch_size": micro_batch,
            "gradient_accumulation_steps": (32 if task == "grpo" else 8) // micro_batch,
            "learning_rate": 2e-4,
            "num_train_epochs": 1,
            "logging_steps": 1,
            "disable_tqdm": True,
            "activation_checkpointing": False,
        }
        if task == "grpo":  # It samples for a whole step at once, whatever the batch size.
            args = trl.GRPOConfig(max_completion_length=answer_tokens, **settings)
            trainer = trl.GRPOTrainer(model, characters, args, **parts)
        elif task == "distill":
            from trl.experimental.gkd import GKDConfig, GKDTrainer

            frozen = transformers.AutoModelForCausalLM.from_pretrained(teacher, dtype=dtype)
            args = GKDConfig(lmbda=0.0, beta=0.0, temperature=1.0, **settings)
            trainer = GKDTrainer(model, frozen, args, **parts)
        elif is_reward:
            trainer = trl.RewardTrainer(model, trl.RewardConfig(**settings), **parts)
        else:
            trainer = trl.KTOTrainer(model, args=trl.KTOConfig(**settings), **parts)
        trainer.train()
    shown = "completions/mean_length" if task == "grpo" else "loss"
    print(json.dumps([row[shown] for row in trainer.state.log_history if "loss" in row]))


if __name__ == "__main__":
    typer.run(main)

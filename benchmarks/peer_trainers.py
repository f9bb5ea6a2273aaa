"""The peers' side of the training benchmarks. Prints each step's loss."""

import json
import math
import tempfile
from pathlib import Path
from typing import Any

import datasets
import torch
import transformers
import typer
from peft import LoraConfig, get_peft_model


def loss_in_float64(outputs: Any, labels: torch.Tensor, num_items_in_batch: int) -> torch.Tensor:
    """Return the usual loss. In fp32, torch's softmax over a large vocabulary is off by 6e-6."""
    logits = outputs.logits[:, :-1].flatten(0, 1).double()
    total = torch.nn.functional.cross_entropy(logits, labels[:, 1:].flatten(), reduction="sum")
    return (total / num_items_in_batch).float()


def main(
    examples_file: Path,
    name: str,
    lora: bool = False,
    packed_length: int = 0,
    dpo: bool = False,
    exact_loss: bool = False,
    micro_batch: int = 8,
) -> None:
    """Train on steps of 8 examples. With `packed_length`, TRL packs them into rows that long."""
    examples = [json.loads(line) for line in examples_file.read_text().splitlines()]
    on_gpu = torch.cuda.is_available()
    transformers.set_seed(42)
    dtype = torch.bfloat16 if on_gpu and lora else torch.float32
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    if lora:
        model = get_peft_model(
            model, LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM")
        )
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    with tempfile.TemporaryDirectory() as folder:
        settings = {
            "output_dir": folder,
            "use_cpu": not on_gpu,
            "bf16": on_gpu,
            "per_device_train_batch_size": micro_batch,
            "gradient_accumulation_steps": 8 // micro_batch,
            "learning_rate": 2e-4,
            "num_train_epochs": 1,
            "logging_steps": 1,
            "disable_tqdm": True,
            "activation_checkpointing": False,
        }
        if dpo:
            from trl import DPOConfig, DPOTrainer

            class OnTokens(DPOTrainer):
                def _prepare_dataset(self, dataset, *_):
                    return dataset

            data = datasets.Dataset.from_list([example["tokens"] for example in examples])
            args = DPOConfig(**settings)
            trainer = OnTokens(model, args=args, train_dataset=data, processing_class=tokenizer)
        elif packed_length:
            from trl import SFTConfig, SFTTrainer, pack_dataset

            data = datasets.Dataset.from_list(examples)
            # Accumulate, so that it takes no more optimizer steps than we do.
            packed_rows = len(pack_dataset(data, packed_length))
            steps = math.ceil(len(examples) / 8)
            settings["gradient_accumulation_steps"] = math.ceil(packed_rows / steps / micro_batch)
            args = SFTConfig(packing=True, max_length=packed_length, **settings)
            trainer = SFTTrainer(model, args, train_dataset=data, processing_class=tokenizer)
        else:
            collator = transformers.DataCollatorForSeq2Seq(tokenizer)
            trainer = transformers.Trainer(
                model,
                transformers.TrainingArguments(**settings),
                collator,
                examples,
                compute_loss_func=loss_in_float64 if exact_loss else None,
            )
        trainer.train()
    print(json.dumps([row["loss"] for row in trainer.state.log_history if "loss" in row]))


if __name__ == "__main__":
    typer.run(main)

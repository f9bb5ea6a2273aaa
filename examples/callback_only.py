"""An ordinary Trainer script. The callback adds metrics, checkpoints, pausing and resuming.

Run it from the repository root, alone or through callback_only.yaml.
"""

import torch
from datasets import load_dataset
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    Trainer,
    TrainingArguments,
)

from determined_llm import DeterminedCallback, hyperparameters

name = hyperparameters().get("model", "distilbert/distilgpt2")
tokenizer = AutoTokenizer.from_pretrained(name)
tokenizer.pad_token = tokenizer.eos_token

files = {split: f"experiments/support/{split}.jsonl" for split in ("train", "validation")}
data = load_dataset("json", data_files=files).map(
    lambda row: tokenizer("\n".join(turn["content"] for turn in row["messages"])),
    remove_columns=["messages"],
)

trainer = Trainer(
    AutoModelForCausalLM.from_pretrained(name),
    TrainingArguments(
        output_dir="runs/callback-only",
        max_steps=20,
        logging_steps=1,
        save_steps=10,
        use_cpu=not torch.accelerator.is_available(),
    ),
    train_dataset=data["train"],
    eval_dataset=data["validation"],
    processing_class=tokenizer,
    data_collator=DataCollatorForLanguageModeling(tokenizer, mlm=False),
    callbacks=[DeterminedCallback()],
)
trainer.train()
trainer.save_model("runs/callback-only/model")  # Not reached after a pause.

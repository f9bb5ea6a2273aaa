"""The baseline: LoRA with the stock Trainer and its padding collator. Prints each step's loss."""

import json
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from peft import LoraConfig, get_peft_model

name, examples_file = sys.argv[1:]
examples = [json.loads(line) for line in Path(examples_file).read_text().splitlines()]
transformers.set_seed(42)
model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
model = get_peft_model(model, LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM"))
collator = transformers.DataCollatorForSeq2Seq(transformers.AutoTokenizer.from_pretrained(name))
with tempfile.TemporaryDirectory() as folder:
    args = transformers.TrainingArguments(
        folder,
        use_cpu=True,
        per_device_train_batch_size=8,
        learning_rate=2e-4,
        num_train_epochs=1,
        logging_steps=1,
        disable_tqdm=True,
    )
    trainer = transformers.Trainer(model, args, collator, examples)
    trainer.train()
print(json.dumps([row["loss"] for row in trainer.state.log_history if "loss" in row]))

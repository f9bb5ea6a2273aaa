"""The peers' side of the benchmarks with pictures. Prints each step's loss, or each answer."""

import json
import tempfile
from pathlib import Path
from typing import Any

import datasets
import torch
import transformers
import typer
from peft import LoraConfig, get_peft_model
from PIL import Image

from benchmarks.clock import CLOCK

app = typer.Typer()
ON_GPU = torch.cuda.is_available()
ONE_TILE = {"do_image_splitting": False, "size": {"longest_edge": 512}}
ROWS_IN_A_STEP = 4
EPOCHS = 3
NEW_TOKENS = 64


def _read(rows_file: Path) -> list[dict]:
    return [json.loads(line) for line in rows_file.read_text().splitlines()]


def _load(name: str) -> tuple[Any, Any]:
    dtype = torch.bfloat16 if ON_GPU else torch.float32
    model = transformers.AutoModelForImageTextToText.from_pretrained(name, dtype=dtype)
    return model, transformers.AutoProcessor.from_pretrained(name, **ONE_TILE)


@app.command()
def finetune(name: str, rows_file: Path, micro_batch: int = 4) -> None:
    """Train LoRA on the language model with TRL, on the same labels as ours."""
    from trl import SFTConfig, SFTTrainer

    chats = [
        {
            "image": row["image"],
            "prompt": [{"role": "user", "content": row["prompt"]}],
            "completion": [{"role": "assistant", "content": row["completion"]}],
            "learned_until": row["learned_until"],
        }
        for row in _read(rows_file)
    ]
    data = datasets.Dataset.from_list(chats).cast_column("image", datasets.Image())
    transformers.set_seed(42)
    model, processor = _load(name)
    lora = LoraConfig(r=16, target_modules=r".*text_model.*_proj", task_type="CAUSAL_LM")
    with tempfile.TemporaryDirectory() as folder:
        args = SFTConfig(
            output_dir=folder,
            use_cpu=not ON_GPU,
            bf16=ON_GPU,
            per_device_train_batch_size=micro_batch,
            gradient_accumulation_steps=ROWS_IN_A_STEP // micro_batch,
            learning_rate=2e-4,
            num_train_epochs=EPOCHS,
            logging_steps=1,
            disable_tqdm=True,
            activation_checkpointing=False,
            max_length=None,
            remove_unused_columns=False,
        )
        model = get_peft_model(model, lora)
        trainer = SFTTrainer(model, args, train_dataset=data, processing_class=processor)
        stock_collator = trainer.data_collator

        def collate(rows: list[dict]) -> dict:
            """TRL also learns what the template writes after a reply's last token. We do not."""
            ends = [row.pop("learned_until") for row in rows]
            batch = stock_collator(rows)
            for labels, end in zip(batch["labels"], ends, strict=True):
                labels[end:] = -100
            return batch

        trainer.data_collator = collate
        trainer.train()
    print(json.dumps([row["loss"] for row in trainer.state.log_history if "loss" in row]))


@app.command()
def infer(name: str, rows_file: Path, micro_batch: int = 8) -> None:
    """Answer greedily with `generate`. The prompts are of nearly one length, so none is sorted."""
    rows = _read(rows_file)
    model, processor = _load(name)
    model.to("cuda" if ON_GPU else "cpu")
    processor.tokenizer.padding_side = "left"
    CLOCK.start()
    answers = []
    for start in range(0, len(rows), micro_batch):
        chosen = rows[start : start + micro_batch]
        texts = []
        for row in chosen:
            parts = [{"type": "image"}, {"type": "text", "text": row["prompt"]}]
            turns = [{"role": "user", "content": parts}]
            texts.append(processor.apply_chat_template(turns, add_generation_prompt=True))
        images = [[Image.open(row["image"])] for row in chosen]
        batch = processor(
            text=texts, images=images, padding=True, add_special_tokens=False, return_tensors="pt"
        )
        batch = batch.to(model.device, model.dtype)
        output = model.generate(**batch, max_new_tokens=NEW_TOKENS, do_sample=False)
        new_tokens = output[:, batch["input_ids"].shape[1] :]
        answers += processor.batch_decode(new_tokens, skip_special_tokens=True)
    CLOCK.mark()
    CLOCK.stop()
    print(json.dumps([answer.strip() for answer in answers]))


if __name__ == "__main__":
    app()

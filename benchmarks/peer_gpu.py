"""TRL's side of the GPU benchmarks, as quick as we could make it. Prints its figures."""

import importlib.util
import itertools
import json
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import datasets
import torch
import transformers
import trl
import typer
from peft import LoraConfig
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.rewards import characters

app = typer.Typer()
ON_GPU = torch.cuda.is_available()


def flash(_: object, *tensors: torch.Tensor, scaling: float, **packed: Any) -> tuple:
    """torch's build of FlashAttention 2. Without that kernel, packed rows need a slow mask."""
    query, key, value = (x[0].transpose(0, 1) for x in tensors[:3])
    ends, longest = packed["cu_seq_lens_q"], packed["max_length_q"]
    output, *_ = torch.ops.aten._flash_attention_forward(
        query, key, value, ends, ends, longest, longest, 0.0, True, False, scale=scaling
    )
    return output[None], None


def _load(folder: Path, **options: Any) -> transformers.PreTrainedModel:
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, use_kernels=False, device_map=0 if ON_GPU else "cpu", **options
    )


def _adapter() -> LoraConfig:
    return LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM")


def _peak_memory_gb() -> float | None:
    return torch.cuda.max_memory_allocated() / 1e9 if ON_GPU else None


class Clock(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.marks = [(time.perf_counter(), 0)]

    def on_log(self, *_: object, logs: dict, **__: object) -> None:
        if "loss" in logs:
            self.marks.append((time.perf_counter(), logs["num_tokens"]))


@app.command()
def sft(
    folder: Path,
    rows_file: Path,
    max_length: int,
    steps: int,
    lora: bool = False,
    checkpointing: bool = False,
    nf4: bool = False,
    rows: int = 1,
    passes: int = 1,
) -> None:
    """With `lora` it packs the examples. Without, they are blocks, on which SDPA is quickest."""
    transformers.AttentionInterface.register("packed", flash)
    attention = "packed" if lora and ON_GPU else "sdpa"
    has_liger = ON_GPU and bool(importlib.util.find_spec("liger_kernel"))
    options: dict[str, Any] = {"attn_implementation": attention}
    if nf4:
        options["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=torch.bfloat16 if ON_GPU else torch.float32,
        )
    model = _load(folder, **options)
    examples = [json.loads(line) for line in rows_file.read_text().splitlines()]
    with tempfile.TemporaryDirectory() as scratch:
        args = trl.SFTConfig(
            scratch, packing=lora, padding_free=lora, max_length=max_length, max_steps=steps,
            per_device_train_batch_size=rows, gradient_accumulation_steps=passes,
            learning_rate=1e-4, use_liger_kernel=has_liger, bf16=ON_GPU, use_cpu=not ON_GPU,
            activation_checkpointing=checkpointing, logging_steps=1, save_strategy="no",
        )  # fmt: skip
        trainer = trl.SFTTrainer(
            model,
            args,
            train_dataset=datasets.Dataset.from_list(examples),
            processing_class=transformers.AutoTokenizer.from_pretrained(folder),
            peft_config=_adapter() if lora else None,
            callbacks=[clock := Clock()],
        )
        trainer.train()
    figures = {
        "speeds": [(b[1] - a[1]) / (b[0] - a[0]) for a, b in itertools.pairwise(clock.marks)],
        "peak_memory_gb": _peak_memory_gb(),
        "first_loss": trainer.state.log_history[0]["loss"],
        "tokens": clock.marks[-1][1],
    }
    print(json.dumps(figures | {"liger": has_liger, "attention": attention}))


@app.command()
def grpo(folder: Path, rows_file: Path, steps: int, answers: int, answer_tokens: int) -> None:
    """GRPO with LoRA, without vLLM. It samples all the `answers` of a step in one batch."""
    prompts = [json.loads(line) for line in rows_file.read_text().splitlines()]
    micro_batch = min(answers, 16)
    with tempfile.TemporaryDirectory() as scratch:
        args = trl.GRPOConfig(
            scratch, max_completion_length=answer_tokens, max_steps=steps, num_generations=8,
            per_device_train_batch_size=micro_batch,
            gradient_accumulation_steps=answers // micro_batch,
            learning_rate=1e-5, bf16=ON_GPU, use_cpu=not ON_GPU, activation_checkpointing=False,
            logging_steps=1, save_strategy="no",
        )  # fmt: skip
        trainer = trl.GRPOTrainer(
            _load(folder),
            characters,
            args,
            train_dataset=datasets.Dataset.from_list(prompts),
            processing_class=transformers.AutoTokenizer.from_pretrained(folder),
            peft_config=_adapter(),
        )
        # Leave out cuDNN's attention, which would build a new plan for each length in decoding.
        kernels = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
        with sdpa_kernel(kernels):
            trainer.train()
    logged = [row for row in trainer.state.log_history if "loss" in row]
    figures = {
        "answer_tokens": statistics.fmean(row["completions/mean_length"] for row in logged),
        "peak_memory_gb": _peak_memory_gb(),
    }
    print(json.dumps(figures))


if __name__ == "__main__":
    app()

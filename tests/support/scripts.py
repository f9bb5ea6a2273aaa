"""A user's Trainer script, with switches for what the tests vary."""

import json
import os
import signal
import time
from pathlib import Path

import requests
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    EarlyStoppingCallback,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

from determined_llm import DeterminedCallback
from tests.support import tiny


class Interrupt(TrainerCallback):
    """During `step`, send this process a signal, or have the master pause or kill the trial."""

    def __init__(self, step, how):
        self.step, self.how = step, how

    def on_step_begin(self, args, state, control, **kwargs):
        first_run = os.environ.get("DET_TRIAL_RUN_ID", "1") == "1"
        if state.global_step + 1 != self.step or not state.is_world_process_zero or not first_run:
            return
        if self.how != "pause":
            os.kill(os.getpid(), signal.Signals[self.how])
            return
        experiment = os.environ["DET_EXPERIMENT_ID"]
        requests.post(f"{os.environ['DET_MASTER']}/api/v1/experiments/{experiment}/pause")
        time.sleep(0.5)  # For the signal to arrive within this step.


def train(
    model_dir,
    out,
    callback="init",
    interrupt=None,
    eval_sets=1,
    trl=False,
    patience=None,
    stream=False,
    **arguments,
):
    """Eight steps in two epochs, on one rank or two. Writes `end.json` after train()."""
    tokenizer = AutoTokenizer.from_pretrained(model_dir)

    def examples(count, seed):
        return [dict(tokenizer(f"{r['prompt']} {r['completion']}")) for r in tiny.rows(count, seed)]

    defaults = {
        "output_dir": str(out),
        "use_cpu": True,
        "learning_rate": 1e-2,
        "num_train_epochs": 2,
        "per_device_train_batch_size": 4 // int(os.environ.get("WORLD_SIZE", 1)),
        "logging_steps": 1,
        "save_steps": 3,
        "disable_tqdm": True,
    }
    named = {"a": examples(4, 1), "b": examples(4, 2)}
    callbacks = [DeterminedCallback()] if callback == "init" else []
    callbacks += [Interrupt(*interrupt)] if interrupt else []
    callbacks += [EarlyStoppingCallback(patience)] if patience else []
    parts = {
        "model": AutoModelForCausalLM.from_pretrained(model_dir),
        "train_dataset": examples(16, 0),
        "eval_dataset": [None, named["a"], named][eval_sets],
        "processing_class": tokenizer,
        "callbacks": callbacks,
    }
    if trl or stream:
        from datasets import Dataset

        parts["train_dataset"] = Dataset.from_list(parts["train_dataset"])
        parts["eval_dataset"] = Dataset.from_list(parts["eval_dataset"])
    if stream:
        parts["train_dataset"] = parts["train_dataset"].to_iterable_dataset()
    if trl:
        from trl import SFTConfig, SFTTrainer

        trainer = SFTTrainer(args=SFTConfig(bf16=False, **defaults | arguments), **parts)
    else:
        collator = DataCollatorForLanguageModeling(tokenizer, mlm=False)
        args = TrainingArguments(**defaults | arguments)
        trainer = Trainer(args=args, data_collator=collator, **parts)
    if callback == "attach":
        DeterminedCallback().attach(trainer)
    elif callback == "add":
        trainer.add_callback(DeterminedCallback())

    result = trainer.train()

    trainer.save_model(Path(out, "final"))
    evaluation = trainer.evaluate() if eval_sets else {}
    if trainer.is_world_process_zero():
        end = {
            "metrics": result.metrics,
            "evaluation": evaluation,
            "history": trainer.state.log_history,
            "engine": type(trainer.model_wrapped).__name__,
            "trainer": type(trainer).__name__,
        }
        Path(out, "end.json").write_text(json.dumps(end))

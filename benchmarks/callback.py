"""What the callback adds to a step, with checkpoints off and every step logged."""

import statistics
import tempfile
import time

import torch
import transformers

from determined_llm import DeterminedCallback

STEP_SECONDS = 0.1


class Waiting(torch.nn.Module):
    """Notes when each pass ends and the next begins. The time between is all overhead."""

    def __init__(self) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))
        self.gaps: list[float] = []
        self.ended = 0.0

    def forward(self, input_ids: torch.Tensor) -> dict:
        self.gaps.append(time.perf_counter() - self.ended)
        time.sleep(STEP_SECONDS)
        self.ended = time.perf_counter()
        return {"loss": self.weight.sum()}


def gap(callbacks: list) -> float:
    with tempfile.TemporaryDirectory() as folder:
        args = transformers.TrainingArguments(
            folder,
            use_cpu=True,
            max_steps=40,
            logging_steps=1,
            save_strategy="no",
            disable_tqdm=True,
        )
        model, data = Waiting(), [{"input_ids": torch.ones(64)}] * 400
        trainer = transformers.Trainer(model, args, train_dataset=data, callbacks=callbacks)
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    return statistics.median(model.gaps[1:])


if __name__ == "__main__":
    shares = [(gap([DeterminedCallback()]) - gap([])) / STEP_SECONDS for _ in range(3)]
    print(f"The callback adds {', '.join(f'{share:.2%}' for share in shares)} to a 100 ms step.")

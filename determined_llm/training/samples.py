"""A few held-out prompts, answered before and after training."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import GenerationConfig

from determined_llm import files
from determined_llm.data.encoding import IGNORE
from determined_llm.data.prepared import PreparedData
from determined_llm.records import SAMPLES_FILE

_MOST_NEW_TOKENS = 64
_TEXT_PROMPT_TOKENS = 24


class Samples:
    def __init__(self, data: PreparedData, tokenizer: Any, count: int) -> None:
        self._tokenizer = tokenizer
        self._prompts: list[list[int]] = []
        self.rows: list[dict[str, str]] = []
        part = (data.validation or data.train)[0].part
        for index in range(min(count, len(part))):
            tokens, labels = part[index]
            start = int(np.argmax(labels != IGNORE)) or min(_TEXT_PROMPT_TOKENS, len(tokens) // 2)
            end = start + int(np.argmax(np.append(labels[start:], IGNORE) == IGNORE))
            expected = tokens[start : min(end, start + _MOST_NEW_TOKENS)].tolist()
            self._prompts.append(tokens[:start].tolist())
            self.rows.append(
                {"prompt": self._text(self._prompts[-1]), "expected": self._text(expected)}
            )

    def _text(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=True))

    def restore(self, checkpoint: Path) -> None:
        """Take the answers from before training, which a resumed model cannot give."""
        if (checkpoint / SAMPLES_FILE).exists():
            for row, stored in zip(
                self.rows, files.read_json(checkpoint / SAMPLES_FILE), strict=False
            ):
                row["before"] = stored.get("before", "")

    def save(self, folder: Path) -> None:
        if self.rows:
            files.write_json(folder / SAMPLES_FILE, self.rows)

    @torch.compiler.set_stance("force_eager")
    def answer(self, model: Any, moment: str, max_length: int) -> None:
        was_training = model.training
        model.eval()
        for prompt, row in zip(self._prompts, self.rows, strict=True):
            greedy = GenerationConfig(
                max_new_tokens=min(_MOST_NEW_TOKENS, max_length - len(prompt)),
                do_sample=False,
                use_cache=True,
                eos_token_id=model.generation_config.eos_token_id,
                pad_token_id=self._tokenizer.eos_token_id,
            )
            ids = torch.tensor([prompt], device=model.device)
            output = model.generate(
                input_ids=ids, attention_mask=torch.ones_like(ids), generation_config=greedy
            )
            row[moment] = self._text(output[0, len(prompt) :].tolist())
        model.train(was_training)

    def show(self) -> None:
        for row in self.rows:
            print()
            for name in ("prompt", "before", "after", "expected"):
                text = " ".join(row.get(name, "").split())
                shown = f"…{text[-200:]}" if name == "prompt" and len(text) > 200 else text
                print(f"{name + ':':<10}{shown}", flush=True)

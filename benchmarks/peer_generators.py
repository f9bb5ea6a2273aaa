"""The peers' side of the generation benchmark. Prints each prompt's answer."""

import json
from pathlib import Path

import torch
import transformers
import typer

from benchmarks.clock import CLOCK


def main(prompts_file: Path, name: str, new_tokens: int, method: str, micro_batch: int = 8) -> None:
    """Answer greedily. `method` is "plain" (the file's order), "sorted" or "generate_batch"."""
    prompts = [json.loads(line)["input_ids"] for line in prompts_file.read_text().splitlines()]
    device, dtype = (
        ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype).to(device)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    settings = model.generation_config
    settings.update(max_new_tokens=new_tokens, do_sample=False)
    CLOCK.start()
    if method == "generate_batch":
        # Its defaults take most of the machine's memory. This is room for every row at once.
        blocks = sum((len(prompt) + new_tokens) // 32 + 2 for prompt in prompts)
        room = transformers.ContinuousBatchingConfig(
            page_size=32, num_blocks=max(blocks, 64), max_batch_tokens=512
        )
        outputs = model.generate_batch(prompts, settings, room).values()
        by_prompt = {tuple(output.prompt_ids): output.generated_tokens for output in outputs}
        answers = {index: by_prompt[tuple(prompt)] for index, prompt in enumerate(prompts)}
    else:
        order = list(range(len(prompts)))
        if method == "sorted":
            order.sort(key=lambda index: len(prompts[index]))
        answers = {}
        for start in range(0, len(order), micro_batch):
            indices = order[start : start + micro_batch]
            batch = tokenizer.pad({"input_ids": [prompts[i] for i in indices]}, return_tensors="pt")
            output = model.generate(**batch.to(device), generation_config=settings)
            answers |= zip(indices, output[:, batch["input_ids"].shape[1] :].tolist(), strict=True)
    texts = [tokenizer.decode(answers[i], skip_special_tokens=True) for i in range(len(prompts))]
    CLOCK.mark()
    CLOCK.stop()
    print(json.dumps(texts))


if __name__ == "__main__":
    typer.run(main)

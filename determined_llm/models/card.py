"""The model card of an export."""

import json
import re
from pathlib import PurePath
from typing import Any

from transformers import PreTrainedConfig

from determined_llm.config.tasks import TASKS
from determined_llm.config.trees import to_yaml
from determined_llm.models import own_code
from determined_llm.models.location import Location
from determined_llm.records.scores import score_cells

_OF_SCORES = [name for name, spec in TASKS.items() if spec.rows == "ranked"]


def model_card(
    trained: dict[str, Any], location: Location, config: PreTrainedConfig, notes: list[str]
) -> str:
    """`trained` is the run's job file. Of paths, only the last part is shown."""
    job = trained.get("hyperparameters", {})
    model = job.get("model", {})
    base = model.get("name", "") if model else location.weights
    kind = "text-classification" if job.get("task") in _OF_SCORES else "text-generation"
    header = {"library_name": "transformers", "pipeline_tag": kind}
    if on_hub := trained.get("hub_base") or location.hub_name:
        header["base_model"] = on_hub
    origin = (
        _code(header.get("base_model") or PurePath(base).name)
        if base
        else "none, trained from scratch"
    )
    lines = [
        f"---\n{to_yaml(header)}---",
        f"# {_code(trained.get('name') or 'model')}",
        f"- Base: {origin}\n- Architecture: {_code(config.model_type)}",
    ]
    if job:
        method = "LoRA, merged" if job.get("lora") is not None else "all weights"
        lines[-1] += f"\n- Task: {job['task']} ({method})"
    if getattr(config, own_code.MARK, False):
        notes = [*notes, "It has model code of its own. Load it with `trust_remote_code=True`."]
    lines += notes
    if template := job.get("data", {}).get("prompt_template"):
        lines.append(
            f"It expects prompts of the form {_code(json.dumps(template, ensure_ascii=False))}."
        )
    if sources := [
        (split, s)
        for split in ("train", "validation")
        for s in trained.get("data", {}).get(split, [])
    ]:
        rows = [
            f"| {split} | {_code(PurePath(s['path']).name)} | {s['examples']:,} | {s['tokens']:,} |"
            for split, s in sources
        ]
        lines += [
            "## Data",
            "\n".join(["| Split | Source | Examples | Tokens |", "|---|---|---|---|", *rows]),
        ]
    if results := trained.get("results"):
        first, last = results
        before, after = score_cells(first), score_cells(last)
        rows = [
            f"| {_code(name)} | {before.get(name, '')} | {text} |"
            for name, text in after.items()
            if name.startswith("eval_")
        ]
        top = [f"| Metric | Step {first['step']} | Step {last['step']} |", "|---|---|---|"]
        lines += ["## Results", "\n".join(top + rows)]
        if "eval_rows" in last:
            lines.append("In brackets are 95% intervals, over `eval_rows` rows.")
    return "\n\n".join(lines) + "\n"


def _code(text: object) -> str:
    """So that a user's text is never read as Markdown or HTML."""
    return "`" + re.sub(r"[`|\s]+", " ", str(text)) + "`"

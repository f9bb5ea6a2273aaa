"""The model card of an export."""

import json
import re
from pathlib import PurePath
from typing import Any

from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from determined_llm.config.tasks import TASKS
from determined_llm.models import own_code
from determined_llm.models.location import Location
from determined_llm.models.serving_tools import tools_section
from determined_llm.records.scores import score_cells
from determined_llm.utils.trees import to_yaml


def model_card(
    trained: dict[str, Any],
    location: Location,
    config: PreTrainedConfig,
    notes: list[str],
    tokenizer: PreTrainedTokenizerBase | None = None,
) -> str:
    """Return the README.md of an export: its base, its task, its data and its results.

    `trained` is the `job.yaml` of the run that made the model, and is empty if another tool
    trained it. `notes` are paragraphs to add. Paths are reduced to their last component, so that
    the card does not reveal private folder names. Given the `tokenizer` of a model that generates,
    the card also says how to serve it with tools.
    """
    job = trained.get("hyperparameters", {})
    task = TASKS.get(job.get("task"))
    pipeline_tag = "text-classification" if task and task.is_reward_model else "text-generation"
    header = {"library_name": "transformers", "pipeline_tag": pipeline_tag}
    hub_base = trained.get("hub_base") or location.hub_name
    if hub_base:
        header["base_model"] = hub_base

    base = job["model"].get("name", "") if job.get("model") else location.weights
    origin = _code(hub_base or PurePath(base).name) if base else "none, trained from scratch"
    facts = [f"- Base: {origin}", f"- Architecture: {_code(config.model_type)}"]
    if job:
        trained_part = "LoRA, merged" if job.get("lora") is not None else "all weights"
        facts.append(f"- Task: {job['task']} ({trained_part})")

    title = _code(trained.get("name") or "model")
    paragraphs = [f"---\n{to_yaml(header)}---", f"# {title}", "\n".join(facts), *notes]
    if getattr(config, own_code.MARK, False):
        paragraphs.append("It has model code of its own. Load it with `trust_remote_code=True`.")
    template = job.get("data", {}).get("prompt_template")
    if template:
        quoted = json.dumps(template, ensure_ascii=False)
        paragraphs.append(f"It expects prompts of the form {_code(quoted)}.")
    if tokenizer is not None:
        paragraphs += tools_section(tokenizer)
    paragraphs += _data_section(trained.get("data", {}))
    if trained.get("results"):
        first, last = trained["results"]
        paragraphs += _results_section(first, last)
    return "\n\n".join(paragraphs) + "\n"


def _data_section(summary: dict[str, Any]) -> list[str]:
    rows = []
    for split in ("train", "validation"):
        for source in summary.get(split, []):
            name = _code(PurePath(source["path"]).name)
            rows.append(f"| {split} | {name} | {source['examples']:,} | {source['tokens']:,} |")
    if not rows:
        return []
    header = ["| Split | Source | Examples | Tokens |", "|---|---|---|---|"]
    return ["## Data", "\n".join(header + rows)]


def _results_section(first: dict[str, Any], last: dict[str, Any]) -> list[str]:
    """Return the paragraphs that set the first validation beside the last."""
    before = score_cells(first)
    lines = [f"| Metric | Step {first['step']} | Step {last['step']} |", "|---|---|---|"]
    for name, after in score_cells(last).items():
        if name.startswith("eval_"):
            lines.append(f"| {_code(name)} | {before.get(name, '')} | {after} |")
    paragraphs = ["## Results", "\n".join(lines)]
    if "eval_rows" in last:
        paragraphs.append("In brackets are 95% intervals, over `eval_rows` rows.")
    return paragraphs


def _code(text: object) -> str:
    """Quote a user's text as inline code, so that it is never read as Markdown or HTML."""
    return "`" + re.sub(r"[`|\s]+", " ", str(text)) + "`"

"""Works out which optional libraries a job imports, so that a container installs only those.

`startup-hook.sh` runs this module, which prints the needs of the container's trial. It runs at each
start, before the optional libraries are there, so it imports neither them nor torch.
"""

import ast
import json
import os
import sys
from pathlib import Path

import pydantic

from determined_llm.config.job import Job, without_deepspeed
from determined_llm.config.named_inputs import own_files
from determined_llm.config.validation import conflicts
from determined_llm.utils.libraries import VISION_MODULES, deferring_extras

BUILT_IN_METRICS = (
    "labels", "accuracy", "macro_f1", "json", "exact_match", "numeric_match", "math", "token_f1",
    "rouge", "tool_calls",
)  # fmt: skip
"""The metrics of `evaluation/metrics.py`, which takes seconds to import. A test compares them."""
_MODULES_OF_METRICS = {"math": "math_verify", "rouge": "rouge_score", "rougeL": "rouge_score"}


def needed_modules(job: Job) -> set[str]:
    """Return the optional modules that the job imports, and all that the user's files import.

    A pipeline needs none, since each of its stages has a container of its own.
    """
    with deferring_extras() as needed:
        conflicts(job)  # It calls `require` for each setting that needs an extra.
    if job != without_deepspeed(job):
        needed.add("deepspeed")
    # Only the model's files say whether its processor needs these, and they are not here yet.
    if "images" in job.model_fields_set:
        needed.update(VISION_MODULES)
    metrics = [*job.evaluation.metrics, *(reward.metric for reward in job.rewards.values())]
    needed |= {module for name, module in _MODULES_OF_METRICS.items() if name in metrics}
    return needed | modules_to_load_code(job)


def modules_to_load_code(job: Job) -> set[str]:
    """Return the modules that the user's files import, and `evaluate` if a metric is from it."""
    needed = set()
    for metric in job.evaluation.metrics:
        if metric not in BUILT_IN_METRICS and ".py:" not in metric:
            needed.add("evaluate")
    for path in own_files(job):
        if path.suffix == ".py":
            needed |= _imported_by(path)
    return needed


def _imported_by(path: Path) -> set[str]:
    """Return the top-level modules that a Python file imports by their absolute names."""
    try:
        tree = ast.parse(path.read_bytes())
    except (SyntaxError, ValueError):  # Skip the file. The job will report the error.
        return set()
    names = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            names.append(node.module)
    return {name.partition(".")[0] for name in names}


def main() -> None:
    """Print the modules that this trial's job needs. Exit with 1 if it has no well-formed job."""
    try:
        job = Job.model_validate(json.loads(os.environ["DET_HPARAMS"]))
    except pydantic.ValidationError:
        sys.exit(1)
    print(*sorted(needed_modules(job)))


if __name__ == "__main__":
    main()

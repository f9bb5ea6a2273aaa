"""Every private name of TRL's that we use. tests/test_upstream.py watches them."""

from typing import Any


def take_dpo_metrics(trainer: Any) -> dict[str, float]:
    """Those of the last batch."""
    gathered = trainer._metrics["train" if trainer.model.training else "eval"]
    metrics = {name: values[-1] for name, values in gathered.items()}
    gathered.clear()
    return metrics

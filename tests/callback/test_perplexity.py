"""The exponent of a loss is a perplexity only if that loss is a plain cross-entropy."""

import pytest
from transformers import Trainer, TrainingArguments

from determined_llm import DeterminedCallback
from tests.support import tiny
from tests.support.processes import Process


class OwnLoss(Trainer):
    def compute_loss(self, model, inputs, **_):
        return model(**inputs).logits.square().mean()


def train(folder, kind):
    smoothing = 0.1 * (kind == "smoothed")
    args = TrainingArguments(
        folder, use_cpu=True, max_steps=1, logging_steps=1, label_smoothing_factor=smoothing
    )
    own = (lambda output, labels, **_: output.logits.mean()) if kind == "function" else None
    model = tiny.model("mixtral", output_router_logits=True) if kind == "router" else tiny.model()
    (OwnLoss if kind == "subclass" else Trainer)(
        model,
        args,
        train_dataset=[{"input_ids": [5, 6, 7], "labels": [5, 6, 7]}],
        compute_loss_func=own,
        callbacks=[DeterminedCallback()],
    ).train()


@pytest.mark.parametrize("kind", ["plain", "subclass", "function", "smoothed", "router"])
def test_reported_only_for_a_cross_entropy(tmp_path, kind):
    Process(train, tmp_path, kind).wait().ok()
    ((_, metrics),) = tiny.metric_rows(tmp_path, "training")
    assert "loss" in metrics and ("perplexity" in metrics) == (kind == "plain")

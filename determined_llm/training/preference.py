"""DPO: TRL's collator, reference model and loss, inside our steps."""

import collections
import copy
from collections.abc import Sequence
from typing import Any

import datasets
import torch
from transformers import PreTrainedModel
from trl import DPOTrainer
from trl.trainer.dpo_trainer import DataCollatorForPreference

from determined_llm.callback.upstream import overriding
from determined_llm.data.encoding import Example, split_pair
from determined_llm.training import upstream
from determined_llm.training.trainer import StepTrainer
from determined_llm.utils.errors import UserError, first_line

_REPORTED = ("rewards/", "logps/")


def pair_inputs(pairs: Sequence[Example]) -> dict[str, Any]:
    names = ("prompt_ids", "chosen_ids", "rejected_ids")
    rows = [
        {name: part.tolist() for name, part in zip(names, split_pair(pair), strict=True)}
        for pair in pairs
    ]
    return dict(DataCollatorForPreference(pad_token_id=0)(rows))


class PreferenceTrainer(StepTrainer, DPOTrainer):
    """The loss is the mean over all of a step's pairs."""

    def __init__(
        self, model: PreTrainedModel, train_dataset: Any, eval_dataset: Any, **kwargs: Any
    ) -> None:
        # TRL tokenizes whatever it is given, and our pairs are tokens already.
        stand_in = datasets.Dataset.from_list([{"prompt": "a", "chosen": " b", "rejected": " c"}])
        reference = None if hasattr(model, "peft_config") else copy.deepcopy(model)
        trained = {weight: weight.data for weight in model.parameters() if weight.requires_grad}
        try:
            super().__init__(
                model=model,
                ref_model=reference,
                train_dataset=stand_in,
                eval_dataset=stand_in,
                **kwargs,
            )
        except (ValueError, NotImplementedError) as error:
            raise UserError(f"hyperparameters.dpo: {first_line(error)}") from None
        for weight, values in trained.items():
            weight.data = values  # TRL rounds a quantized model's adapter to bf16.
        self.train_dataset, self.eval_dataset = train_dataset, eval_dataset
        self._sums: dict[bool, Any] = collections.defaultdict(collections.Counter)

    def mean_loss(
        self, model: PreTrainedModel, inputs: dict[str, Any], weight: int
    ) -> torch.Tensor:
        # TRL would gather its metrics as if every rank held as many pairs.
        with (
            overriding(self.accelerator, "gather", lambda value: value),
            overriding(self.accelerator, "gather_for_metrics", lambda value: value),
        ):
            try:
                loss: torch.Tensor = self.compute_loss(model, inputs)
            except ValueError as error:  # TRL meets an unknown loss only here.
                raise UserError(f"hyperparameters.dpo: {first_line(error)}") from None
        sums = self._sums[self.model.training]
        sums["pairs"] += weight
        for name, value in upstream.take_dpo_metrics(self).items():
            if name.startswith(_REPORTED):
                sums[name] += value * weight
        return loss

    def other_metrics(self, training: bool) -> dict[str, float]:
        sums = self._sums.pop(training, None)
        if not sums:
            return {}
        local = torch.tensor(list(sums.values()), device=self.args.device)
        pairs, *totals = self.accelerator.reduce(local, "sum").tolist()
        return {name: total / pairs for name, total in zip(list(sums)[1:], totals, strict=True)}

    def create_model_card(self, *_: object, **__: object) -> None:
        """TRL would write one into the run folder at each save."""

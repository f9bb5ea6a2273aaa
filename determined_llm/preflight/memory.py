"""Says whether a job fits its devices, and finds a change that makes it fit."""

import dataclasses
import itertools

from determined_llm import memory
from determined_llm.config.validation import conflicts, examine_job
from determined_llm.memory import GB
from determined_llm.plan import make_plan
from determined_llm.utils.errors import UserError
from determined_llm.utils.trees import merged, to_yaml

_TILE, _OFFLOAD = 2048, "training.activation_checkpointing_kwargs"


class Estimate(memory.Estimate):
    def offers(self) -> list[tuple[str, list[object]]]:
        """From those that keep the result and the speed, to those that change what is learned."""
        plan, job, dims = self.plan, self.plan.job, self.plan.dims
        config, slots = "deepspeed_configs/{}.json".format, plan.hardware.slots
        splits, is_long = slots > 1 and dims.tensor == 1, self.longest > 2 * _TILE
        groups = [size for size in range(dims.sequence + 1, slots + 1) if slots % size == 0]
        offers: list[tuple[str, list[object], object]] = [
            ("micro_batch_tokens", [self.longest], self.tokens > self.longest),
            ("training.fsdp", [True], splits and dims.stage is None and not dims.shard),
            ("training.deepspeed", [config("zero2")], splits and dims.stage in (0, 1)),
            ("training.activation_checkpointing", [True], not plan.recomputes_activations),
            ("training.deepspeed", [config("zero3")], splits and dims.stage in (0, 1, 2)),
            ("mlp_tile_tokens", [_TILE], is_long and not job.mlp_tile_tokens),
            ("parallel.sequence", [*groups], is_long and not self.is_padded),
            (_OFFLOAD, [{"offload": True}], is_long and not plan.hardware.is_cpu),
            ("training.optim", ["adamw_8bit"], plan.optimizer.startswith("adamw_torch")),
            ("training.deepspeed", [config("zero2_offload")], not plan.hardware.is_cpu),
            ("lora", [True], job.lora is None),
            ("model.quantization", ["nf4"], not self.shape.quantization),
        ]
        return [(key, values) for key, values, applies in offers if applies]

    def changed(self, changes: dict[str, object]) -> "Estimate | None":
        """None if the job would be refused."""
        values = merged(self.plan.job.model_dump(exclude_unset=True), changes)
        job, problems = examine_job(values, {}, self.plan.hardware.slots)
        if not job or set(problems) - set(conflicts(self.plan.job)):
            return None
        return dataclasses.replace(self, plan=make_plan(job, self.plan.hardware))

    def on(self, device_gb: float | None) -> "Estimate":
        """As the job would run on such a device."""
        return self.fitted(device_gb) if device_gb and not self.plan.hardware.is_cpu else self

    def verdict(self, device_gb: float | None) -> str:
        """Raises if it does not fit."""
        parts = ", ".join(f"{name} {size / GB:.2f}" for name, size in self.parts.items())
        device = "CPU rank" if self.plan.hardware.is_cpu else "GPU"
        text = f"About {self.gigabytes:.2f} GB on each {device} ({parts}), with {self.tokens:,} "
        text += f"tokens in a {'padded' if self.is_padded else 'flat'} micro-batch."
        if (most := dataclasses.replace(self, lengths=()).gigabytes) > self.gigabytes:
            text += (
                f" That is for rows like the first ones; rows of full length need {most:.2f} GB."
            )
        if device_gb is None or self.gigabytes <= device_gb:
            return text + (f" It fits in {device_gb:g} GB." if device_gb else "")
        text += f" It does not fit in {device_gb:g} GB."
        keys, values = zip(*reversed(self.offers()), strict=True) if self.offers() else ((), ())
        # Counting so tries every set of cheap changes before a dearer one.
        for chosen in itertools.product(*([None, *each] for each in values)):
            changes = _nested({k: v for k, v in reversed([*zip(keys, chosen, strict=True)]) if v})
            if (other := self.changed(changes)) and other.on(device_gb).gigabytes <= device_gb:
                lines = to_yaml({"hyperparameters": changes}).rstrip()
                needed = other.on(device_gb).gigabytes
                raise UserError(f"{text} It needs {needed:.2f} GB with these lines:\n\n{lines}\n")
        raise UserError(
            f"{text} No setting makes it fit. Use more slots, a shorter `data.max_length` or a "
            "smaller model."
        )


def _nested(changes: dict[str, object]) -> dict[str, object]:
    tree: dict[str, object] = {}
    for key, value in changes.items():
        section, _, name = key.rpartition(".")
        tree = merged(tree, {section: {name: value}} if section else {name: value})
    return tree

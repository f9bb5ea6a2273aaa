"""Says whether a job fits its devices, and finds a change that makes it fit."""

import dataclasses
import itertools

from determined_llm import memory
from determined_llm.config.conflicts import conflicts
from determined_llm.config.trees import merged
from determined_llm.config.validation import examine_job
from determined_llm.memory import GB, Shape, add_empty_adapter
from determined_llm.plan import make_plan
from determined_llm.utils.errors import UserError

__all__ = ["Estimate", "Shape", "add_empty_adapter"]


class Estimate(memory.Estimate):
    def offers(self) -> list[tuple[str, object]]:
        """From those that keep the result and the speed, to those that change what is learned."""
        plan, job, stage = self.plan, self.plan.job, self.plan.dims.stage or 0
        config = "deepspeed_configs/{}.json".format
        splits = plan.hardware.slots > 1 and plan.dims.tensor == 1
        offers = [
            ("micro_batch_tokens", self.longest, self.tokens > self.longest),
            ("training.deepspeed", config("zero2"), splits and stage < 2),
            ("training.activation_checkpointing", True, not plan.recomputes_activations),
            ("training.deepspeed", config("zero3"), splits and stage != 3),
            ("training.optim", "adamw_8bit", plan.optimizer.startswith("adamw_torch")),
            ("training.deepspeed", config("zero2_offload"), not plan.hardware.is_cpu),
            ("lora", True, job.lora is None),
            ("model.quantization", "nf4", not self.shape.quantization),
        ]
        return [(key, value) for key, value, applies in offers if applies]

    def changed(self, changes: dict[str, object]) -> "Estimate | None":
        """None if the job would be refused."""
        values = self.plan.job.model_dump(exclude_unset=True)
        for key, value in changes.items():
            section, _, name = key.rpartition(".")
            values = merged(values, {section: {name: value}} if section else {name: value})
        job, problems = examine_job(values, {}, self.plan.hardware.slots)
        if not job or set(problems) - set(conflicts(self.plan.job)):
            return None
        return dataclasses.replace(self, plan=make_plan(job, self.plan.hardware))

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
        offers = self.offers()
        # Counting in binary tries every set of cheap changes before a dearer one.
        for chosen in itertools.product((False, True), repeat=len(offers)):
            changes = dict(itertools.compress(offers, reversed(chosen)))
            if (other := self.changed(changes)) and other.gigabytes <= device_gb:
                listed = " and ".join(f"`{k}: {str(v).lower()}`" for k, v in changes.items())
                raise UserError(f"{text} It needs {other.gigabytes:.2f} GB with {listed}.")
        raise UserError(
            f"{text} No setting makes it fit. Use more slots, a shorter `data.max_length` or a "
            "smaller model."
        )

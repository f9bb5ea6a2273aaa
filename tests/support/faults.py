"""Faults to plant in a process before it runs. Each is bound with functools.partial."""

import os
import signal
import time

import torch
import transformers

from determined_llm.training.trainer import StepTrainer


def _in_step(step, action):
    original = StepTrainer.training_step

    def training_step(self, *args):
        if self.state.global_step + 1 == step:
            action()
        return original(self, *args)

    StepTrainer.training_step = training_step


def signal_launcher(step, number):
    """The signal goes to `detllm run` itself, as a user's would."""
    launcher = os.getpid()

    def send():
        if os.environ.get("RANK", "0") == "0":
            os.kill(launcher, number)
            if os.getpid() != launcher:
                time.sleep(0.5)  # For the launcher to pass it on within this step.

    _in_step(step, send)


def kill_last_rank(step):
    def kill():
        if int(os.environ.get("RANK", 0)) == int(os.environ.get("WORLD_SIZE", 1)) - 1:
            os.kill(os.getpid(), signal.SIGKILL)

    _in_step(step, kill)


def on_last_rank(step, action, *arguments):
    def act():
        if int(os.environ.get("RANK", 0)) == int(os.environ.get("WORLD_SIZE", 1)) - 1:
            action(*arguments)

    _in_step(step, act)


def spoil_weights(step):
    """After this step's update, one number of the last rank's is NaN. Its loss was sound."""
    original = transformers.DefaultFlowCallback.on_step_end

    @torch.no_grad()
    def on_step_end(self, args, state, control, model, **kwargs):
        if state.global_step == step and args.process_index == args.world_size - 1:
            weight = [each for each in model.parameters() if each.requires_grad][-1]
            part = weight.to_local() if hasattr(weight, "to_local") else weight
            getattr(part, "ds_tensor", part).view(-1)[0] = float("nan")
        return original(self, args, state, control, **kwargs)

    transformers.DefaultFlowCallback.on_step_end = on_step_end


def together(*faults):
    for plant, *arguments in faults:
        plant(*arguments)


def kill_during_save(step):
    """After the weights are written, and before the optimizer is."""
    original = transformers.Trainer.save_model

    def save_model(self, *args, **kwargs):
        original(self, *args, **kwargs)
        if self.state.global_step == step and self.args.should_save:
            os.kill(os.getpid(), signal.SIGKILL)

    transformers.Trainer.save_model = save_model


def record_gradients(path):
    """Save the first step's gradients, after the ranks have combined them."""
    original = transformers.DefaultFlowCallback.on_pre_optimizer_step

    def on_pre_optimizer_step(self, args, state, control, model, **kwargs):
        if state.global_step == 0 and state.is_world_process_zero:
            torch.save({n: p.grad for n, p in model.named_parameters() if p.requires_grad}, path)
        return original(self, args, state, control, **kwargs)

    transformers.DefaultFlowCallback.on_pre_optimizer_step = on_pre_optimizer_step


def pause_at(step, number=signal.SIGTERM):
    return signal_launcher, step, number

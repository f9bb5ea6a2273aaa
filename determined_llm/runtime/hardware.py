"""Describes the devices that a trial runs on, and finds GPUs that torch cannot use."""

import os
import re
from pathlib import Path
from typing import NamedTuple

import torch
from transformers.utils import is_torch_xla_available

from determined_llm.runtime import launch

_DEVICE_FOLDER = Path("/dev")
_OLDEST_DRIVERS = {"12": 525, "13": 580}  # By the major version of CUDA.


class UnusableGpus(NamedTuple):
    """GPUs that are there for a trial, but that torch cannot use."""

    number: int
    advice: str
    """Sentences that give the likely cause and its remedy."""
    are_assigned: bool
    """Whether a cluster has given them to the trial."""


class Hardware(NamedTuple):
    """The devices that a trial runs on. The defaults describe CPUs."""

    slots: int
    """The number of processes in the trial, each with one device."""
    is_cpu: bool = True
    has_bf16: bool = False
    """Whether the device is an accelerator that computes in bfloat16 natively."""
    cuda_capability: tuple[int, int] = (0, 0)
    """The compute capability of a CUDA device, and (0, 0) for any other device."""
    is_xla: bool = False
    """Whether the device, such as a TPU, is run through XLA."""
    memory_gb: float = 0.0
    """The total memory of one CUDA GPU in GB, or 0 if it is unknown."""
    unusable_gpus: UnusableGpus | None = None
    """Set only if the hardware is described as CPUs because torch cannot use these GPUs."""

    @classmethod
    def detect(cls, slots: int) -> "Hardware":
        """Return this machine's hardware, for a trial with `slots` processes."""
        if not torch.accelerator.is_available():
            if is_torch_xla_available():
                return cls(slots, is_cpu=False, has_bf16=True, is_xla=True)
            return cls(slots, unusable_gpus=_unseen_gpus())
        if not torch.cuda.is_available():
            return cls(slots, is_cpu=False, has_bf16=_has_bf16())
        try:
            card = torch.cuda.get_device_properties(launch.Ranks.from_launcher().local_rank)
        except RuntimeError:  # torch may count the cards without starting the driver.
            return cls(slots, unusable_gpus=_unusable(slots, _driver_advice()))
        if not _has_kernels_for(card.major, card.minor):
            advice = (
                f"torch {torch.__version__} has no kernels for the {card.name}, which is too old. "
                "Install a build of torch for an earlier CUDA."
            )
            return cls(slots, unusable_gpus=_unusable(slots, advice))
        return cls(
            slots,
            is_cpu=False,
            has_bf16=_has_bf16(),
            cuda_capability=(card.major, card.minor),
            memory_gb=card.total_memory / 1e9,
        )

    @classmethod
    def of_cluster(cls, slots: int) -> "Hardware":
        """Return the hardware to assume for a remote cluster: GPUs of compute capability 9.0."""
        return cls(slots, is_cpu=False, has_bf16=True, cuda_capability=(9, 0))

    @property
    def is_cuda(self) -> bool:
        """Return whether the devices are CUDA GPUs."""
        return self.cuda_capability > (0, 0)


def _has_bf16() -> bool:
    device = torch.get_device_module(torch.accelerator.current_accelerator())
    is_bf16_supported = getattr(device, "is_bf16_supported", lambda **_: False)
    return bool(is_bf16_supported(including_emulation=False))


def _has_kernels_for(major: int, minor: int) -> bool:
    """Return whether a card of this compute capability is as new as torch's oldest kernels need."""
    numbers = re.findall(r"(?:sm|compute)_(\d+)", " ".join(torch.cuda.get_arch_list()))
    return 10 * major + minor >= min(map(int, numbers), default=0)


def _unusable(count: int, advice: str) -> UnusableGpus:
    assigned = launch.gpus_given()
    return UnusableGpus(assigned or count, advice, are_assigned=assigned > 0)


def _unseen_gpus() -> UnusableGpus | None:
    """Return the GPUs that this process may use, if any. torch has found no accelerator."""
    count = launch.gpus_given()
    if not count:
        count = _cards_here()
        if count and _is_cluster_trial():  # It was given none of its agent's cards.
            return None
    return _unusable(count, _driver_advice()) if count else None


def _is_cluster_trial() -> bool:
    try:
        return launch.cluster_info() is not None
    except AssertionError:  # Determined asserts until its launch script has detected the GPUs.
        return True


def _cards_here() -> int:
    """Return the number of NVIDIA cards that are neither hidden from this process nor forbidden."""
    first_visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0].strip()
    if not first_visible.startswith(("GPU-", "MIG-")) and not first_visible.isdigit():
        return 0
    files = _DEVICE_FOLDER.glob("nvidia[0-9]*")
    permitted = [file for file in files if os.access(file, os.R_OK | os.W_OK)]
    # WSL has no such files. A CUDA build of torch counts the cards there, even with an old driver.
    return len(permitted) or torch.cuda.device_count()


def _driver_advice() -> str:
    cuda = torch.version.cuda
    if cuda is None:
        return f"torch {torch.__version__} was built without CUDA. Install a build with it."
    oldest = _OLDEST_DRIVERS.get(cuda.partition(".")[0])
    driver = f"NVIDIA driver {oldest} or later" if oldest else f"a driver for CUDA {cuda}"
    return (
        f"torch {torch.__version__} needs {driver}, and `nvidia-smi` shows the installed one. "
        "Update the driver, or install a build of torch for an earlier CUDA."
    )

"""Fails when a library moves a private name that we rely on."""

import inspect
import re

import determined
import pytest
from deepspeed import DeepSpeedEngine
from determined import core
from determined.common import detignore, storage
from determined.experimental import Determined
from torch._inductor import mkldnn_lowerings
from torch._inductor.fx_passes import mkldnn_fusion
from transformers import PreTrainedModel, Trainer, TrainingArguments
from trl import DPOTrainer

from tests.support import tiny

OWNERS = {
    "callback/upstream.py": [Trainer, TrainingArguments, DeepSpeedEngine],
    "training/upstream.py": [DPOTrainer],
    "models/upstream.py": [PreTrainedModel, mkldnn_lowerings, mkldnn_fusion],
    "runtime/upstream.py": [
        determined.TrialInfo,
        core.Context,
        Determined,
        core.TrainContext,
        detignore,
        core.CheckpointContext,
        storage.StorageManager,
    ],
}
PACKAGE = tiny.ROOT / "determined_llm"
PRIVATE_ATTRIBUTE = re.compile(r"(?<!self)\.(_[a-z]\w*)")
NOT_UPSTREAMS = {"_replace", "_exit", "_callback"}


@pytest.mark.parametrize("module", OWNERS)
def test_private_names_still_exist(module):
    text = (PACKAGE / module).read_text()
    names = {*PRIVATE_ATTRIBUTE.findall(text), *re.findall(r'"(_\w+)"', text)}
    upstream = "".join(map(inspect.getsource, OWNERS[module]))
    assert names
    assert [name for name in names if not re.search(rf"\b{name}\b", upstream)] == []


def test_private_names_are_used_nowhere_else():
    stray = {
        f"{path.name}: {name}"
        for path in PACKAGE.rglob("*.py")
        if path.name != "upstream.py"
        for name in set(PRIVATE_ATTRIBUTE.findall(path.read_text())) - NOT_UPSTREAMS
    }
    assert stray == set()

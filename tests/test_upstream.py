"""Fails when a library moves a private name that we rely on."""

import ast
import inspect
import re
import textwrap

import determined
import pytest
import torch
from deepspeed import DeepSpeedEngine
from determined import core
from determined.common import detignore, storage
from determined.experimental import Determined
from torch._ops import OpOverload
from torch.distributed.fsdp import FSDPModule
from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPParamGroup, FSDPState
from transformers import (
    PreTrainedConfig,
    PreTrainedModel,
    Trainer,
    TrainerCallback,
    TrainingArguments,
    modeling_utils,
)
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts

from determined_llm.parallel.upstream import ParallelTrainer
from tests.support import tiny

OWNERS = {
    "callback/upstream.py": [Trainer, TrainingArguments, DeepSpeedEngine],
    "models/upstream.py": [PreTrainedModel, PreTrainedConfig, torch, torch._C, GptOssExperts],
    "parallel/upstream.py": [
        Trainer,
        OpOverload,
        FSDPState,
        FSDPParamGroup,
        object.__new__(FSDPModule),
    ],
    "inference/engines/local/upstream.py": [torch, FSDPState, object.__new__(FSDPModule)],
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
PRIVATE_ATTRIBUTE = re.compile(r"(?<!self)(?<!super\(\))\.(_[a-z]\w*)")
COMMENT_LINE = re.compile(r"^ *#.*", re.M)
NOT_UPSTREAMS = {"_replace", "_asdict", "_fields", "_make", "_exit", "_callback"}


def defined_in(owner):
    """Its attributes, and those that its code assigns. A mere mention in its source is not one."""
    tree = ast.parse(textwrap.dedent(inspect.getsource(owner))) if inspect.isclass(owner) else None
    nodes = [node for node in ast.walk(tree) if isinstance(node, ast.Attribute)] if tree else []
    return {*dir(owner), *(node.attr for node in nodes if isinstance(node.ctx, ast.Store))}


@pytest.mark.parametrize("module", OWNERS)
def test_private_names_still_exist(module):
    text = (PACKAGE / module).read_text()
    names = {*PRIVATE_ATTRIBUTE.findall(text), *re.findall(r'"(_\w+)"', text)}
    operators = {
        name for name in names if hasattr(torch.ops.mkldnn, name) or hasattr(torch.ops.aten, name)
    }
    names -= {"_python_dispatch"}  # A module, whose import would fail.
    assert names
    assert names - operators - set().union(*map(defined_in, OWNERS[module])) == set()


def test_private_names_are_used_nowhere_else():
    stray = {
        f"{path.name}: {name}"
        for path in PACKAGE.rglob("*.py")
        if path.name != "upstream.py"
        for name in PRIVATE_ATTRIBUTE.findall(COMMENT_LINE.sub("", path.read_text()))
        if name not in NOT_UPSTREAMS
    }
    assert stray == set()


def test_the_trainer_still_calls_the_methods_that_we_override():
    overridden = {name for name in vars(ParallelTrainer) if not name.startswith("__")}
    overridden.remove("load_shards")
    source = inspect.getsource(Trainer)
    assert len(overridden) == 5
    assert [name for name in overridden if f"self.{name}(" not in source] == []


def test_loading_still_calls_the_functions_that_parking_replaces():
    source = inspect.getsource(PreTrainedModel._load_pretrained_model)
    for name in ("safe_open", "caching_allocator_warmup"):
        assert f"{name}(" in source and hasattr(modeling_utils, name)


def test_no_event_carries_the_trainer_yet(tmp_path):
    """Once one does, `trainer_being_built` need no longer search the stack."""
    given = []

    class Listener(TrainerCallback):
        def on_init_end(self, *args, **kwargs):
            given.extend([*args, *kwargs.values()])

    args = TrainingArguments(tmp_path, use_cpu=True)
    trainer = Trainer(tiny.model(), args, callbacks=[Listener()])
    assert any(each is trainer.model for each in given)
    assert not any(each is trainer or each is trainer.callback_handler for each in given)


def test_a_client_of_a_session_has_all_that_one_of_the_sdk_has(monkeypatch):
    from determined.common import api
    from determined.common.api import authentication
    from determined.experimental import Determined

    from determined_llm.runtime.upstream import client_of

    session = api.Session("http://127.0.0.1:1", "someone", "token", cert=None)
    monkeypatch.setattr(authentication, "login_with_cache", lambda *_, **__: session)
    assert vars(client_of(session)) == vars(Determined(session.master))

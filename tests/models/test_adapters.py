"""Each of peft's settings changes the adapter or is refused."""

import functools
import warnings

import pytest
import torch
from peft import LoraConfig

from determined_llm.config.fields import field_types
from determined_llm.config.trainer_arguments import without_effect
from determined_llm.config.validation import validate_job
from determined_llm.models.adapters import unmatched_settings, with_new_adapter
from determined_llm.models.lora_limits import is_plain_lora
from determined_llm.utils.errors import UserError, raise_problems
from tests.support import faults, tiny

ATTENTION = {"target_modules": ["q_proj", "v_proj"]}
# Each key's value, and the other settings that it needs.
APPLIED = {
    "r": (4, {}),
    "target_modules": (["q_proj"], {}),
    "exclude_modules": (["q_proj"], {}),
    "lora_alpha": (3, {}),
    "lora_dropout": (0.5, {}),
    "bias": ("all", {}),
    "use_rslora": (True, {}),
    "modules_to_save": (["norm"], {}),
    "init_lora_weights": ("gaussian", {}),
    "layers_to_transform": ([1], ATTENTION),
    "rank_pattern": ({"q_proj": 2}, {}),
    "alpha_pattern": ({"layers.1.mlp.up_proj": 2}, {}),
    "trainable_token_indices": ([3], {}),
    "use_dora": (True, {}),
    "lora_bias": (True, ATTENTION),
    "target_parameters": (["up_proj.weight"], ATTENTION),
    "velora_config": ({"num_groups": 2}, {}),
    "ensure_weight_tying": (True, {"modules_to_save": ["embed_tokens"]}),
}
REFUSED = [
    ("rank_pattern", {"query": 2}, {}),
    ("alpha_pattern", {"k_proj": 2}, ATTENTION),
    ("layers_to_transform", [1, 2], ATTENTION),
    ("layers_pattern", "blocks", ATTENTION | {"layers_to_transform": [1]}),
    ("target_parameters", ["experts.up"], ATTENTION),
    ("init_lora_weights", "eva", {}),
    ("loftq_config", {"loftq_bits": 4}, {}),
    ("loftq_config", {"loftq_bits": 3}, {"init_lora_weights": "loftq"}),
    ("init_lora_weights", "pissa_niter_[number of iters]", {}),
    ("init_lora_weights", "pissa", {"target_modules": ["lm_head"]}),
    ("lora_bias", True, {}),
    ("trainable_token_indices", [320], {}),
    ("trainable_token_indices", {"norm": [3]}, {}),
    ("modules_to_save", ["lm_head"], {"trainable_token_indices": [3]}),
    ("ensure_weight_tying", True, {"target_modules": ["lm_head"], "use_dora": True}),
    ("use_qalora", True, {}),
    ("qalora_group_size", 8, {}),
    ("alora_invocation_tokens", [5], {}),
    ("megatron_core", "other.core", {}),
    ("layer_replication", [[0, 1], [0, 2]], {}),
    ("inference_mode", True, {}),
    ("task_type", "SEQ_CLS", {}),
    ("peft_type", "IA3", {}),
    ("fan_in_fan_out", True, {}),
    *((key, "other", {}) for key in ("revision", "base_model_name_or_path", "peft_version")),
    *(
        (key, {"rho": 2}, {})
        for key in field_types(LoraConfig)
        if key.endswith("_config") and key not in APPLIED and key != "loftq_config"
    ),
    *((key, {"rho": 2}, {}) for key in ("auto_mapping", "use_bdlora")),
]


def adapter(lora):
    """What is trained, and how the logits answer to it."""
    job = validate_job({"task": "sft", "model": "any", "data": {"train": "x"}, "lora": lora}, {}, 1)
    raise_problems(list(without_effect(job, validates=True)))
    with warnings.catch_warnings(action="ignore"):
        model = with_new_adapter(tiny.model(attention_bias=True, tie_word_embeddings=True), job, [])
    raise_problems(list(unmatched_settings(model, job)))
    trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    for weight in trained.values():
        weight.data += 0.05
    kinds = [type(module).__name__ for module in model.modules()]
    logits = model.train()(torch.arange(3, 9)[None]).logits
    return list(trained), list(model.state_dict()), kinds, logits.tolist()


def test_every_key_of_peft_is_tried():
    assert field_types(LoraConfig).keys() == APPLIED.keys() | {key for key, *_ in REFUSED}


@pytest.mark.parametrize("key", APPLIED)
def test_applied(key):
    value, others = APPLIED[key]
    assert adapter(others) == adapter(others) != adapter(others | {key: value})


@pytest.mark.parametrize(("key", "value", "others"), REFUSED, ids=[key for key, *_ in REFUSED])
def test_refused(key, value, others):
    with pytest.raises(UserError, match=key):
        adapter(others | {key: value})


@pytest.mark.parametrize(
    ("lora", "is_plain"),
    [
        ({"use_rslora": True, "init_lora_weights": "gaussian"}, True),
        ({"init_lora_weights": "pissa_niter_4"}, False),
        ({"init_lora_weights": "olora"}, False),
        ({"bias": "all"}, False),
        ({"trainable_token_indices": [3]}, False),
        ({"target_modules": ".*(q_proj|lm_head)"}, False),
    ],
    ids=str,
)
def test_which_adapters_are_plain_lora(tmp_path, lora, is_plain):
    job = validate_job({"task": "sft", "model": "any", "data": {"train": "x"}, "lora": lora}, {}, 1)
    with warnings.catch_warnings(action="ignore"):
        with_new_adapter(tiny.model(attention_bias=True), job, []).save_pretrained(tmp_path)
    assert is_plain_lora(tmp_path) == is_plain


def test_every_layers_pissa_sketch_starts_from_seed_zero():
    """Stored adapters rely on it, as the sketch is taken out of the base again at each load."""
    lora = {"r": 2, "init_lora_weights": "pissa_niter_1", **ATTENTION}
    job = validate_job({"task": "sft", "model": "any", "data": {"train": "x"}, "lora": lora}, {}, 1)
    base = tiny.model()
    adapted = with_new_adapter(tiny.model(), job, []).get_base_model()
    for name in ("model.layers.0.self_attn.q_proj", "model.layers.1.self_attn.v_proj"):
        weight = base.get_submodule(name).weight.detach()
        torch.manual_seed(0)
        left, values, right = torch.svd_lowrank(weight, 2, niter=1)
        residual = adapted.get_submodule(name).base_layer.weight
        torch.testing.assert_close(residual, weight - left * values @ right.T)


def accept_unapplied_settings():
    from determined_llm.plan import Plan

    Plan.refuse_unapplied = lambda *_: None
    functools.partial(*faults.pause_at(2))()


def test_a_run_that_began_with_an_unapplied_setting_still_resumes(run):
    job = (
        "lora.use_qalora=true",
        "lora.rank_pattern={query: 2}",
        "training.greater_is_better=true",
    )
    run("new", *job).refused("use_qalora", "greater_is_better")
    run("old", *job, fault=(accept_unapplied_settings,)).ok()
    assert "`query` matches no adapted layer" in run("old", *job).ok().stderr

"""DPO, against TRL's trainer and the paper."""

import typing
import weakref

import datasets
import pytest
import torch
import torch.nn.functional as F
from transformers import AutoConfig, AutoModelForCausalLM

from determined_llm.config.methods import DpoLoss
from determined_llm.config.validation import validate_job
from determined_llm.data.tokens.encoding import EncodingConfig
from determined_llm.data.tokens.pairs import split_pair
from determined_llm.data.tokens.prepared import prepare
from determined_llm.forward.flat import FlatForward
from determined_llm.forward.flat_proof import make_flat
from determined_llm.forward.padded import PaddedForward
from determined_llm.models.traits import ModelTraits
from determined_llm.plan import Hardware, make_plan
from determined_llm.records.run_folder import RunFolder
from determined_llm.rendering.renderer import Renderer
from determined_llm.training.methods.dpo import DPO
from tests.support import faults, tiny
from tests.support.processes import detllm

CPU = torch.device("cpu")
SETTINGS = [
    *({"loss_type": name, "label_smoothing": 0.1} for name in typing.get_args(DpoLoss)),
    {"loss_type": "udpo"},
    {"loss_type": "discopop", "discopop_tau": 0.5},
    {"loss_type": ["sigmoid", "bco_pair", "sft"], "loss_weights": [0.8, 0.2, 1.0]},
    {"f_divergence_type": "forward_kl"},
    {"f_divergence_type": "js_divergence", "loss_type": "ipo"},
    {"f_divergence_type": "alpha_divergence", "f_alpha_divergence_coef": 0.3},
    {"f_divergence_type": "alpha_divergence", "f_alpha_divergence_coef": 1.0},
    {"ld_alpha": 0.4, "loss_type": ["sigmoid_norm", "sft"]},
    {"use_weighting": True, "loss_type": ["hinge", "sft"]},
]
EXPERTS = {"num_local_experts": 4, "router_aux_loss_coef": 0.1}


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [*(("llama", each) for each in SETTINGS), ("mixtral", {})],
    ids=str,
)
def test_loss_gradients_and_metrics_are_trls(tmp_path, tokenizer, architecture, settings):
    import trl

    options = {"initializer_range": 0.1} | (EXPERTS if architecture == "mixtral" else {})
    reference, ours, theirs = (tiny.model(architecture, **options) for _ in range(3))
    for model in (ours, theirs):
        model.model.norm.weight.data *= torch.linspace(0.5, 1.5, 32)
    data = {"train": str(tiny.write_jsonl(tmp_path / "pairs.jsonl", tiny.pairs(5))), "holdout": 0}
    settings = settings | {"beta": 0.3}
    job = validate_job({"task": "dpo", "model": "any", "data": data, "dpo": settings}, {}, 1)
    config = EncodingConfig(tokenizer, Renderer(tokenizer), 256, "drop", "pairs")
    part = prepare(job.dataset, config).train[0].part
    pairs = [part[index] for index in range(5)]

    def summed(model, sequence):
        ids, labels = (torch.tensor(array[None]).long() for array in sequence[:2])
        scores = -F.cross_entropy(model(ids).logits[0, :-1], labels[0, 1:], reduction="none")
        return scores[labels[0, 1:] != -100].detach()

    groups = []
    for group in (DPO.group(pair, 0) for pair in pairs):
        sides = [summed(reference, side) for side in group.sequences]
        shared, alpha = min(map(len, sides)), settings.get("ld_alpha", 1)
        scores = [float(side[:shared].sum() + alpha * side[shared:].sum()) for side in sides]
        groups.append(group._replace(prepared=scores))
    if router := ModelTraits.of(ours).router_weight(job.spec):
        forward = PaddedForward(ours, CPU, router)
    else:
        assert make_flat(ours, 256).reason is None
        forward = FlatForward(ours, CPU, shares_prefixes=True)
    method = DPO(job, context=None)
    loss, metrics = method.loss(groups, forward)

    args = trl.DPOConfig(
        tmp_path, use_cpu=True, bf16=False, activation_checkpointing=False, **settings
    )
    unused = datasets.Dataset.from_list([{"prompt": "a", "chosen": " b", "rejected": " c"}])
    trainer = trl.DPOTrainer(
        theirs, reference, args, train_dataset=unused, processing_class=tokenizer
    )
    names = ("prompt_ids", "chosen_ids", "rejected_ids")
    rows = [dict(zip(names, map(list, split_pair(pair)), strict=True)) for pair in pairs]
    expected = trainer.compute_loss(theirs.train(), trainer.data_collator(rows))

    torch.testing.assert_close(loss / 5, expected, rtol=1e-4, atol=0)
    wanted = torch.cat(
        [g.flatten() for g in torch.autograd.grad(expected, list(theirs.parameters()))]
    )
    found = torch.cat([g.flatten() for g in torch.autograd.grad(loss / 5, list(ours.parameters()))])
    assert (found - wanted).norm() < 1e-4 * wanted.norm()
    for name, total in metrics.items():
        assert total.item() / 5 == pytest.approx(trainer._metrics["train"][name][0], abs=1e-4)


def test_dpo_loss_is_the_papers(run, tmp_path, dpo, wide_model, tokenizer):
    run("run", *dpo).ok()
    tuned, base = map(AutoModelForCausalLM.from_pretrained, (tmp_path / "run/model", wide_model))

    def log_ratio(pair, side):
        asked = f"<|im_start|>user\n{pair['prompt']}<|im_end|>\n<|im_start|>assistant\n"
        prompt, reply = tokenizer([asked, f"{pair[side]}<|im_end|>"])["input_ids"]
        inputs = {
            "input_ids": torch.tensor([prompt + reply]),
            "labels": torch.tensor([[-100] * len(prompt) + reply]),
        }
        return (base(**inputs).loss - tuned(**inputs).loss).item() * len(reply)

    margins = [log_ratio(pair, "chosen") - log_ratio(pair, "rejected") for pair in tiny.pairs(11)]
    expected = -F.logsigmoid(0.3 * torch.tensor(margins)).mean().item()
    assert tiny.curve(tmp_path / "run", "validation", "eval_loss")[-1][1] == pytest.approx(
        expected, abs=1e-4
    )


def count_reference_pairs():
    from determined_llm.training.context import TrainingContext

    original = TrainingContext.map_groups

    def map_groups(self, step, compute):
        print(len(step.groups))
        return original(self, step, compute)

    TrainingContext.map_groups = map_groups


def test_the_reference_scores_each_pair_once_also_over_a_pause(run, tmp_path, dpo, model_dir):
    job = (*dpo, f"model={model_dir}")  # It has dropout in its attention.
    first = run("run", *job, "training.max_steps=3", fault=(count_reference_pairs,)).ok()
    assert sum(map(int, first.stdout.split())) == 11 + 11  # For training, and for validation.
    assert tiny.curve(tmp_path / "run", name="rewards/margins")[0] == (1, 0)
    assert "perplexity" not in tiny.metric_rows(tmp_path / "run", "training")[0][1]
    more = ("--resume", tmp_path / "run")
    again = run("run", *job, "training.max_steps=6", flags=more, fault=(count_reference_pairs,))
    assert again.ok().stdout == "" and len(tiny.curve(tmp_path / "run")) == 6


def test_dropout_that_a_model_reads_from_its_config_is_off_and_still_saved(run, tmp_path, dpo):
    rates = {"hidden_dropout": 0.5, "attention_dropout": 0.25}
    model = tiny.save_model(tmp_path / "falcon", "falcon", parallel_attn=False, **rates)
    for off in (True, False):
        job = (*dpo, f"model={model}", "training.max_steps=1", f"dpo.disable_dropout={off}")
        run(f"{off}", *job).ok()
        (_, margin), *_ = tiny.curve(tmp_path / f"{off}", name="rewards/margins")
        assert (abs(margin) < 1e-6) == off  # Without dropout the model begins as its reference.
    saved = AutoConfig.from_pretrained(RunFolder(tmp_path / "True").result())
    assert {name: getattr(saved, name) for name in rates} == rates


@pytest.mark.slow
def test_the_reference_is_the_adapter_that_the_job_began_with(run, tmp_path, dpo):
    run("first", *dpo, "lora.r=4", "lora.bias=all").ok()
    job = (*dpo, "lora=true", f"model={tmp_path}/first")
    for fault in (faults.pause_at(1), None):
        run("second", *job, fault=fault).ok()
    margins = dict(tiny.curve(tmp_path / "second", "validation", "eval_rewards/margins"))
    assert margins[0] == 0 < margins[6]


def test_a_mixture_of_experts_says_that_its_loss_depends_on_the_slots(run, tmp_path, dpo):
    job = (*dpo, f"model={tiny.save_model(tmp_path / 'experts', 'mixtral', **EXPERTS)}")
    warning = "depends on the number of slots"
    assert warning in run("run", *job, "training.max_steps=1").ok().stderr
    assert "router loss" in tiny.paths(tmp_path / "run")["fallbacks"]["shared_prompts"]
    settings = [word for override in job for word in ("--config", override)]
    assert warning in detllm("check", tmp_path / "job.yaml", "--local", *settings).ok().stdout


def test_the_default_learning_rate_is_trls():
    from trl import DPOConfig

    job = validate_job({"task": "dpo", "model": "any", "data": {"train": "pairs.jsonl"}}, {}, 1)
    arguments = make_plan(job, Hardware(1)).trainer_arguments(1, {}, on_cluster=False)
    assert arguments["learning_rate"] == DPOConfig.learning_rate == 1e-6


def refuse_earlier_graphs():
    loss = DPO.loss
    markers = []

    def watched(self, groups, forward):
        assert all(marker() is None for marker in markers), "an earlier graph is still alive"
        sums = loss(self, groups, forward)
        if sums.loss.requires_grad:
            # As an int8 layer does, this node of the graph holds a tensor that `backward` leaves.
            metric = sums.loss * 1
            metric.grad_fn.metadata["held"] = held = torch.zeros(1)
            markers.append(weakref.ref(held))
            print("watched a graph", flush=True)
            return sums._replace(metrics={**sums.metrics, "watched": metric})
        return sums

    DPO.loss = watched


def test_a_micro_batchs_graph_is_freed_before_the_next(run, dpo):
    job = ("micro_batch_tokens=100", "training.max_steps=1", "data.validation=false")
    finished = run("run", *dpo, *job, fault=(refuse_earlier_graphs,)).ok()
    assert finished.stdout.count("watched a graph") > 1

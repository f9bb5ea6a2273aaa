"""The memory estimate, on models without weights."""

import pytest

from determined_llm.config.validation import validate_job
from determined_llm.memory import MemoryEstimate, Shape
from determined_llm.models.loading import ModelSpec
from determined_llm.plan import Hardware, make_plan
from determined_llm.preflight.memory import describe_fit


@pytest.fixture
def estimate(model_dir):
    def of(architecture, config, lengths=(), slots=1, max_length=2048, **changes):
        model = {"architecture": architecture, "tokenizer": str(model_dir), "config": config}
        values = {"task": "sft", "model": model, "data": {"train": "rows.jsonl"}} | changes
        job = validate_job(values, {}, slots)
        shape = Shape(ModelSpec.of(job.base_model), job)
        return MemoryEstimate(
            make_plan(job, Hardware.of_cluster(slots)), shape, max_length, lengths
        )

    return of


SIZES = {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 8, "num_key_value_heads": 8, "vocab_size": 256_000}


def test_a_model_that_will_be_padded_is_estimated_so(estimate):
    flat, asked = estimate("llama", SIZES), estimate("llama", SIZES, padding="longest")
    mpt = estimate("mpt", {"hidden_size": 512, "num_hidden_layers": 2, "vocab_size": 256_000})
    logits = 8192 * 256_000 * 4
    assert mpt.parts["loss"] == asked.parts["loss"] > logits > flat.parts["loss"]
    assert "padded micro-batch" in describe_fit(mpt, None)


def test_a_token_passes_through_each_of_its_experts(estimate):
    one, four = (estimate("mixtral", SIZES | {"num_experts_per_tok": n}) for n in (1, 4))
    dense, wide = (estimate("mistral", SIZES | {"intermediate_size": n}) for n in (2048, 4 * 2048))
    assert one.parts["activations"] == pytest.approx(dense.parts["activations"], rel=0.1)
    assert four.parts["activations"] == pytest.approx(wide.parts["activations"], rel=0.15)
    assert four.parts["activations"] > 2 * one.parts["activations"]


def test_short_rows_fill_no_micro_batch(estimate):
    full, short = estimate("llama", SIZES), estimate("llama", SIZES, lengths=[40, 60] * 100)
    assert (full.tokens, short.tokens) == (8192, 8 * 60)
    assert short.parts["activations"] == pytest.approx(full.parts["activations"] * 480 / 8192)
    assert f"full length need {full.gigabytes:.2f} GB" in describe_fit(short, None)


def test_a_model_that_lora_cannot_adapt_is_estimated_for_full_training(estimate):
    assert estimate("mamba", {"hidden_size": 64, "num_hidden_layers": 2}).parts["optimizer"]


def test_the_micro_batch_follows_the_card_unless_the_job_sets_it(estimate):
    deep = SIZES | {"num_hidden_layers": 32, "hidden_size": 1024}
    free, fixed = estimate("llama", deep), estimate("llama", deep, micro_batch_tokens=3000)
    sizes = [free.fitted(card).plan.batch.max_tokens for card in (24, 40, 80)]
    assert sizes == sorted(set(sizes)) and sizes[-1] == 16384
    assert all(free.fitted(card).gigabytes < card for card in (24, 40, 80))
    assert fixed.fitted(80).plan.batch.max_tokens == 3000


def test_each_saving_for_long_rows_lowers_the_activations(estimate):
    changes, sizes = {"slots": 4, "max_length": 2**16}, []
    recomputing = {"activation_checkpointing": True}
    for more in (
        {"training": recomputing},
        {"mlp_tile_tokens": 2048},
        {"training": recomputing | {"activation_checkpointing_kwargs": {"offload": True}}},
        {"parallel": {"sequence": 4}},
    ):
        changes |= more
        sizes.append(
            estimate("llama", SIZES | {"num_hidden_layers": 8}, **changes).parts["activations"]
        )
    assert sizes == sorted(set(sizes), reverse=True)

"""The memory estimate, on models without weights."""

import pytest

from determined_llm.config.validation import validate_job
from determined_llm.models.loading import ModelSpec
from determined_llm.plan import Hardware, make_plan
from determined_llm.preflight.memory import Estimate, Shape


@pytest.fixture
def estimate(model_dir):
    def of(architecture, config, lengths=(), **changes):
        model = {"architecture": architecture, "tokenizer": str(model_dir), "config": config}
        values = {"task": "sft", "model": model, "data": {"train": "rows.jsonl"}} | changes
        job = validate_job(values, {}, 1)
        shape = Shape(ModelSpec.of(job.base_model), job)
        return Estimate(make_plan(job, Hardware.of_cluster(1)), shape, 2048, lengths)

    return of


SIZES = {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 8, "num_key_value_heads": 8, "vocab_size": 256_000}


def test_a_model_that_will_be_padded_is_estimated_so(estimate):
    flat, asked = estimate("llama", SIZES), estimate("llama", SIZES, padding="longest")
    cohere = estimate("cohere", SIZES)
    logits = 8192 * 256_000 * 4
    assert cohere.parts["loss"] == asked.parts["loss"] > logits > flat.parts["loss"]
    assert "padded micro-batch" in cohere.verdict(None)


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
    assert f"full length need {full.gigabytes:.2f} GB" in short.verdict(None)


def test_a_model_that_lora_cannot_adapt_is_estimated_for_full_training(estimate):
    assert estimate("mamba", {"hidden_size": 64, "num_hidden_layers": 2}).is_padded

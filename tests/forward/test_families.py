"""Today's families on the flat path, against their own plain pass."""

import numpy as np
import pytest
import torch

from determined_llm.forward.attention_layers import Reach
from determined_llm.forward.flat_proof import make_flat
from determined_llm.forward.padded import padded_inputs
from determined_llm.models.traits import ModelTraits
from determined_llm.rendering.example import Example
from tests.support import families
from tests.support.passes import flat_loss, random_examples

# Past the window, past a recurrent layer's chunk, and in two of its classes of length.
LENGTHS = (30, 2, 70, 17)


def own_loss(model, examples):
    """One example at a time, so that not even padding is involved."""
    counts = [int((example.labels[1:] != -100).sum()) for example in examples]
    losses = [model(**padded_inputs([example]), use_cache=False).loss for example in examples]
    return sum(loss * count for loss, count in zip(losses, counts, strict=True)) / sum(counts)


def assert_same_loss_and_gradients(losses, models):
    torch.testing.assert_close(*losses, rtol=0, atol=1e-5)
    for loss in losses:
        loss.backward()
    gradients = [{n: w.grad for n, w in m.named_parameters() if w.grad is not None} for m in models]
    torch.testing.assert_close(*gradients, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("name", [*families.FAMILIES, *families.RELATIVES, *families.MULTIMODAL])
def test_the_flat_pass_gives_the_models_own_results(name):
    model, reference = (families.model(name).eval() for _ in range(2))
    assert ModelTraits.of(model).flat_length >= 256
    assert make_flat(model, 256).reason is None
    examples = random_examples(LENGTHS)
    losses = flat_loss(model, examples), own_loss(reference, examples)
    assert_same_loss_and_gradients(losses, (model, reference))
    prompt = torch.tensor([[5, 6, 7]])
    ours, own = (m.generate(prompt, max_new_tokens=12, do_sample=False) for m in (model, reference))
    assert ours.equal(own)


@pytest.mark.parametrize("name", ["qwen3_5_text", "gpt_oss"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_blocks_find_their_own_layout_again(name, reentrant):
    model, reference = (families.model(name) for _ in range(2))
    assert make_flat(model, 256).reason is None
    model.activation_checkpointing_enable({"use_reentrant": reentrant})
    batches = [random_examples(lengths) for lengths in (LENGTHS, (9, 12))]
    losses = [sum(map(f, (m, m), batches)) for f, m in ((flat_loss, model), (own_loss, reference))]
    assert_same_loss_and_gradients(losses, (model, reference))


@pytest.mark.parametrize("name", ["mixtral", "qwen3_moe", "gpt_oss"])
def test_the_router_loss_is_the_models_own(name):
    options = {"output_router_logits": True, "router_aux_loss_coef": 0.5}
    model, reference = (families.model(name, **options) for _ in range(2))
    assert make_flat(model, 256).reason is None
    examples = random_examples(LENGTHS)
    losses = (
        flat_loss(model, examples, router_weight=0.5),
        reference(**padded_inputs(examples)).loss,
    )
    assert_same_loss_and_gradients(losses, (model, reference))


@pytest.mark.parametrize(
    ("name", "reaches"),
    [
        ("gemma3_text", [Reach(window=families.WINDOW), Reach()]),
        ("phimoe", [Reach(window=families.WINDOW)] * 2),  # Only its mask knows.
        ("llama4_text", [Reach(chunk=families.WINDOW), Reach()]),
    ],
)
def test_windows_and_chunks_are_read_from_the_masks(name, reaches):
    layers = make_flat(families.model(name), 256).layers
    assert [layer.reach for layer in layers.values()] == reaches


@pytest.mark.parametrize("name", ["gemma4_text", "qwen3_5_text", "gpt_oss", "llama4_text"])
def test_a_shared_prompt_is_computed_once(name):
    model, reference = (families.model(name).eval() for _ in range(2))
    assert make_flat(model, 256).reason is None
    opening, *endings = (each.input_ids for each in random_examples((20, 7, 1, 13)))
    rows = [*(np.append(opening, ending) for ending in endings), opening[:12], endings[2]]
    examples, widths = [Example(row, row) for row in rows], []
    model.get_input_embeddings().register_forward_hook(lambda _, x, __: widths.append(x[0].numel()))
    losses = flat_loss(model, examples, shares_prefixes=True), own_loss(reference, examples)
    assert widths == [20 + 7 + 1 + 13 + 1 + 13]  # Even `opening[:12]` keeps its last token.
    assert_same_loss_and_gradients(losses, (model, reference))

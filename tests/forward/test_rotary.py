"""LongRoPE rows in one padded pass, against transformers' own pass on each row alone."""

import json

import pytest
import torch
from transformers import AutoModelForSequenceClassification

from determined_llm.forward import score
from determined_llm.forward.flat_proof import make_flat
from determined_llm.forward.heads import cross_entropy, log_probabilities
from determined_llm.forward.padded import PaddedForward
from determined_llm.utils.errors import UserError
from tests.support import tiny
from tests.support.passes import random_examples
from tests.support.processes import detllm

SWITCH = 16
CPU = torch.device("cpu")
ROPE = {
    "rope_type": "longrope",
    "rope_theta": 100.0,
    "short_factor": [1.0] * 4,
    "long_factor": [4.0] * 4,
    "original_max_position_embeddings": SWITCH,
}


def switching(architecture="phi3", **options):
    options = options or {"rope_parameters": dict(ROPE), "original_max_position_embeddings": SWITCH}
    return tiny.model(architecture, initializer_range=0.25, **options)


def loss_alone(model, example):
    labels = torch.tensor(example.labels)[None]
    mean = model(input_ids=torch.tensor(example.input_ids)[None], labels=labels).loss
    return mean * (labels[:, 1:] != -100).sum()


@pytest.mark.parametrize(
    ("lengths", "shape"), [((4, SWITCH, SWITCH + 1, 30), None), ((9, SWITCH), (3, 40))]
)
def test_each_row_has_the_loss_and_the_gradients_that_it_has_alone(lengths, shape):
    model = switching()
    model.gradient_checkpointing_enable()
    examples = random_examples(lengths)
    forward = PaddedForward(model, CPU, shape=shape)
    weights = list(model.parameters())
    expected = sum(loss_alone(model, example) for example in examples)
    loss, _ = forward(examples, cross_entropy)
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(-forward(examples, log_probabilities)[0].sum(), expected)
    gradients = [torch.autograd.grad(each, weights) for each in (loss, expected)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)


def test_a_switch_in_one_type_of_layer_is_found():
    rope = {"full_attention": dict(ROPE), "sliding_attention": {"rope_type": "default"}}
    model = switching("gemma3_text", rope_parameters=rope, layer_types=list(rope), head_dim=8)
    examples = random_examples((12, 30))
    loss, _ = PaddedForward(model, CPU)(examples, cross_entropy)
    torch.testing.assert_close(loss, sum(loss_alone(model, example) for example in examples))
    assert "rotary" in make_flat(model, 30).reason


def test_a_reward_models_dummy_token_does_not_lengthen_its_row():
    config = switching().config
    config.num_labels = 1
    config.pad_token_id = 319
    model = AutoModelForSequenceClassification.from_config(config).eval()
    rows = [example.input_ids for example in random_examples((5, SWITCH, SWITCH + 1))]
    expected = torch.cat([model(input_ids=torch.tensor(row)[None]).logits[0] for row in rows])
    torch.testing.assert_close(score(PaddedForward(model, CPU), rows, None), expected)
    assert "rotary" in make_flat(model, SWITCH).reason


def test_mixed_rows_are_refused_if_each_block_has_its_own_rotary_module():
    model = switching()
    model.model.layers[0].rotary_emb = type(model.model.rotary_emb)(model.config)
    with pytest.raises(UserError, match="changes past 16 tokens"):
        PaddedForward(model, CPU)(random_examples((4, 30)), cross_entropy)


@pytest.mark.slow
def test_lm_eval_scores_short_requests_alike_beside_a_long_one(tmp_path):
    folder = tmp_path / "model"
    for part in (switching(), tiny.tokenizer()):
        part.save_pretrained(folder)
    rows = [{"q": "red", "a": "blue"}, {"q": "red green blue " * 10, "a": "blue"}]
    task = {"task": "mine", "dataset_path": "json", "test_split": "train"}
    task["dataset_kwargs"] = {"data_files": str(tiny.write_jsonl(tmp_path / "rows.jsonl", rows))}
    task |= {"output_type": "loglikelihood", "doc_to_text": "q", "doc_to_target": "a"}
    (tmp_path / "task.yaml").write_text(json.dumps(task))

    def perplexity(batch_size):
        flags = ("--lm-eval", tmp_path / "task.yaml", "--config", f"engine.batch_size={batch_size}")
        env = {"HF_UPDATE_DOWNLOAD_COUNTS": "0"}
        result = detllm("evaluate", "--model", folder, "--json", *flags, env=env)
        return json.loads(result.ok().stdout)["mine/perplexity"]

    assert perplexity(2) == pytest.approx(perplexity(1), rel=1e-4)

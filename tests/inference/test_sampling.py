"""The batch's one sampling call, against transformers' processors and scipy's test of fit."""

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from determined_llm.config.inference import Generation
from determined_llm.inference.engines.local import sampling
from determined_llm.inference.engines.local.sampling import Draw, choose, random_key

SEEN = np.array([0, 3, 3, 7])
SETTINGS = st.builds(
    Generation,
    temperature=st.sampled_from([0.5, 1.0, 3.0]),
    top_p=st.sampled_from([1.0, 0.3, 0.97]),
    top_k=st.sampled_from([None, 1, 9, 600, 5000]),
    min_p=st.sampled_from([0.0, 0.05]),
    repetition_penalty=st.sampled_from([1.0, 1.7]),
)


def expected_shares(logits, settings):
    steps = [
        transformers.RepetitionPenaltyLogitsProcessor(settings.repetition_penalty),
        transformers.TemperatureLogitsWarper(settings.temperature),
        transformers.TopKLogitsWarper(settings.top_k or len(logits)),
        transformers.TopPLogitsWarper(settings.top_p),
        transformers.MinPLogitsWarper(settings.min_p),
    ]
    processed = transformers.LogitsProcessorList(steps)(torch.tensor(SEEN[None]), logits[None])
    return processed[0].softmax(0)


@given(st.lists(SETTINGS, min_size=1, max_size=5), st.sampled_from([11, 1500]))
def test_each_row_keeps_the_tokens_that_transformers_would(settings, size):
    logits = torch.randn(len(settings), size, generator=torch.Generator().manual_seed(0)) * 2
    expected = torch.stack([*map(expected_shares, logits, settings)])
    raced, original = [], sampling._race
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sampling, "_race", lambda *given: raced.append(given[0]) or original(*given))
        tokens, _ = choose(logits.clone(), [Draw(each, 1, 0, SEEN) for each in settings])
    torch.testing.assert_close(raced[0] / raced[0].sum(1, keepdim=True), expected)
    assert (expected.gather(1, tokens[:, None]) > 0).all()


@pytest.mark.parametrize("varies", ["seed", "sample", "step"])
def test_samples_follow_the_distribution(varies):
    count, settings, logits = 6000, Generation(temperature=1), torch.linspace(0, 3, 23)
    draws = [
        Draw(settings, random_key(n * (varies == "seed"), n * (varies == "sample")), step)
        for n in range(count)
        for step in [n * (varies == "step")]
    ]
    tokens, _ = choose(logits.repeat(count, 1), draws)
    expected = logits.double().softmax(0) * count
    assert stats.chisquare(tokens.bincount(minlength=23), expected).pvalue > 0.001


def test_rounding_and_other_rows_seldom_change_a_draw():
    generator, settings = torch.Generator().manual_seed(0), Generation(temperature=1)
    logits = torch.randn(200, 20_000, generator=generator)
    draws = [Draw(settings, random_key(seed, 0), 5) for seed in range(200)]
    tokens, _ = choose(logits.clone(), draws)
    rounded, _ = choose(logits.bfloat16().float().flip(0), draws[::-1])
    assert (tokens == rounded.flip(0)).sum() >= 195 and len(set(tokens.tolist())) > 190


def test_greedy_and_cold_rows_beside_sampled_ones():
    logits = torch.randn(3, 50, generator=torch.Generator().manual_seed(0))
    settings = [Generation(temperature=t, logprobs=True) for t in (0, 1e-44, 9)]
    tokens, logprobs = choose(logits.clone(), [Draw(each, 1, 0) for each in settings])
    assert tokens[:2].tolist() == logits[:2].argmax(1).tolist()
    torch.testing.assert_close(logprobs, logits.log_softmax(1)[range(3), tokens])

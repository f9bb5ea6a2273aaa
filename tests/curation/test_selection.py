"""Which of a prompt's answers are kept, and which settings of rejection sampling are refused."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from determined_llm.config.curate import Curate
from determined_llm.config.validation import examine_job
from determined_llm.curation.candidates import CandidateAnswer
from determined_llm.curation.selection import Rated, select

DRAWS = st.lists(
    st.tuples(
        st.sampled_from(["a", "A ", "b", "c", "d"]),
        st.sampled_from([None, -1.0, 0.0, 0.0, 1.0, 2.0]),
        st.sampled_from([None, None, None, "cut", "error"]),
    ),
    min_size=1,
    max_size=8,
)


def rated(text, reward, trouble):
    if trouble == "error":
        return Rated(CandidateAnswer(error="down"), error="down")
    candidate = CandidateAnswer([{"role": "assistant", "content": text}], [[]], flaw=trouble)
    return Rated(candidate, None if trouble else reward)


def text_of(answer):
    return answer.candidate.turns[0]["content"].strip().lower()


@given(DRAWS, st.sampled_from([None, 0.0, 1.0]), st.sampled_from([None, 2]), st.booleans())
def test_the_best_distinct_answers_are_kept(draws, minimum, best, pairs):
    answers = [rated(*draw) for draw in draws]
    settings = Curate(min_reward=minimum, best=best, pairs=pairs)
    selection = select(answers, settings, are_scored=True)

    highest = {}
    for answer in answers:
        if answer.reward is not None:
            highest[text_of(answer)] = max(answer.reward, highest.get(text_of(answer), -9))
    rewards = sorted(highest.values(), reverse=True)
    tops = [reward for reward in rewards if minimum is None or reward >= minimum][: best or 1]
    expected = [(top,) for top in tops]
    if pairs:
        expected = [(top, rewards[-1 - n]) for n, top in enumerate(tops) if top > rewards[-1 - n]]
    assert [tuple(answer.reward for answer in row) for row in selection.kept] == expected

    kept = [answer for row in selection.kept for answer in row]
    assert len(set(map(text_of, kept))) == len(kept)
    assert sum(answer.fate == "kept" for answer in answers) == len(kept)
    if not kept:
        has_failure = any(answer.error for answer in answers)
        assert (selection.reason == "failed") == has_failure
        assert selection.reason in ("failed", "tie", "low reward", "no reward", "cut")


def test_without_rewards_all_distinct_answers_are_kept_in_their_order():
    answers = [rated(text, None, None) for text in ("b", "a", "B", "c")]
    selection = select(answers, Curate(), are_scored=False)
    assert [text_of(answer) for (answer,) in selection.kept] == ["b", "a", "c"]


SAMPLING = {"model": "teacher", "generation": {"n": 4, "temperature": 1}}
REWARDS = {"rewards": {"right": {"metric": "exact_match"}}}


def test_the_key_n_is_understood_as_a_master_passes_it_on():
    hparams = {"task": "curate", "input": "rows.jsonl", "model": "teacher"}
    job, problems = examine_job(hparams | {"generation": {"false": 4, "temperature": 1}}, {}, 1)
    assert (job.generation.n, problems) == (4, [])


@pytest.mark.parametrize(
    ("settings", "key"),
    [
        (REWARDS, "rewards"),
        ({"evaluation": {"judge": {"model": "m", "rubric": "r"}}}, "evaluation"),
        ({"generation": {"temperature": 1}}, "generation"),
        ({"curate": {"best": 2}}, "curate.best"),
        (SAMPLING | {"curate": {"min_reward": 0}}, "curate.min_reward"),
        (SAMPLING | {"curate": {"pairs": True}}, "curate.pairs"),
        (REWARDS | {"model": "teacher", "curate": {"pairs": True}}, "curate.pairs"),
        (SAMPLING | {"evaluation": {"metrics": ["exact_match"]}}, "evaluation.metrics"),
        ({"model": "teacher", "generation": {"logprobs": True}}, "generation.logprobs"),
        (
            SAMPLING | REWARDS | {"curate": {"pairs": True}, "agent": {"tools": ["a.py:f"]}},
            "curate.pairs",
        ),
    ],
)
def test_a_setting_that_cannot_be_applied_is_refused(settings, key):
    _, problems = examine_job({"task": "curate", "input": "rows.jsonl", **settings}, {}, 1)
    assert [problem.partition(":")[0] for problem in problems] == [f"hyperparameters.{key}"]

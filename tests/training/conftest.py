import pytest

from tests.support import tiny


@pytest.fixture
def dpo(tmp_path, wide_model):
    odd = [{"prompt": "same", "chosen": "box", "rejected": "box"}]
    pairs = tiny.write_jsonl(tmp_path / "pairs.jsonl", tiny.pairs(11) + odd)
    data = f"data={{train: {pairs}, validation: {pairs}}}"
    return "task=dpo", f"model={wide_model}", data, "dpo.beta=0.3", "training.learning_rate=1e-3"

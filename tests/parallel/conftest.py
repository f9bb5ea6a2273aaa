import pytest


@pytest.fixture
def plain(wide_model):
    """Several passes in a step, some of them with a filler."""
    return (
        f"model={wide_model}",
        "micro_batch_tokens=90",
        "training.learning_rate=1e-3",
        "training.weight_decay=0.1",
    )

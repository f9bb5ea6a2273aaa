import os
import tempfile

# Before torch is imported: two test workers share the cores, and results must not vary by device.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ["CUDA_VISIBLE_DEVICES"] = ""
_cache = tempfile.TemporaryDirectory(prefix="detllm-test-cache-")
os.environ["DETLLM_CACHE"] = _cache.name

import pytest  # noqa: E402
from hypothesis import settings  # noqa: E402

from tests.support import tiny  # noqa: E402

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def tokenizer():
    return tiny.tokenizer()


@pytest.fixture(scope="session")
def model_dir(tmp_path_factory):
    """A tiny Llama with dropout, and its tokenizer."""
    return tiny.save_model(tmp_path_factory.mktemp("models") / "llama", attention_dropout=0.1)


@pytest.fixture(scope="session")
def shared_data():
    folder = tiny.ROOT.parent / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the public data files in ../shared/data are not here")
    return folder

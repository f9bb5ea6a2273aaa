import functools
import os
import tempfile

# Before torch is imported: two test workers share the cores, and results must not vary by device.
os.environ.setdefault("OMP_NUM_THREADS", "1")
if not os.environ.get("DETLLM_TEST_GPU"):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # Else a fork could not use CUDA after a look.
os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", DVC_NO_ANALYTICS="1", WANDB_ERROR_REPORTING="false")
_cache = tempfile.TemporaryDirectory(prefix="detllm-test-cache-")
os.environ["DETLLM_CACHE"] = _cache.name

import pytest  # noqa: E402
from hypothesis import settings  # noqa: E402

from tests.support import faults, tiny  # noqa: E402
from tests.support.processes import detllm  # noqa: E402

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


@pytest.fixture
def run(tmp_path, model_dir):
    """Runs a tiny job with overrides, in the run folder `tmp_path / name`."""
    file = tiny.write_experiment(tmp_path / "job.yaml", tiny.job(tmp_path, model_dir))

    def start(name, *overrides, slots=1, flags=(), fault=None, launch=detllm):
        settings = [word for override in overrides for word in ("--config", override)]
        before = functools.partial(*fault) if fault else None
        arguments = ("run", file, "--out", tmp_path / name, "--slots", slots, *settings, *flags)
        return launch(*arguments, before=before, cwd=tmp_path)

    return start


@pytest.fixture(scope="session")
def wide_model(tmp_path_factory):
    """Without dropout, and with weights large enough for bitsandbytes to hold state in 8 bits."""
    folder = tmp_path_factory.mktemp("models") / "wide"
    return tiny.save_model(folder, hidden_size=64, intermediate_size=128, head_dim=16)


@pytest.fixture
def resumes_exactly(run, tmp_path):
    """Asserts it of a job that is paused once.

    Fills the folder `run`, and returns its paths.
    """

    def check(*overrides, slots=1):
        run("unbroken", *overrides, slots=slots).ok()
        run("run", *overrides, slots=slots, fault=faults.pause_at(3)).ok()
        run("run", *overrides, slots=slots).ok()
        assert tiny.resumes(tmp_path / "run") == [3]
        tiny.assert_same_run(tmp_path / "run", tmp_path / "unbroken")
        return tiny.paths(tmp_path / "run")

    return check

"""A job that failed says so: ranks that die or hang, exits in the user's code, and no signal."""

import ctypes
import functools
import os
import signal
import time

import pytest

from determined_llm.records.run_folder import RunFolder
from determined_llm.runtime.local import PAUSE_VARIABLE
from determined_llm.storage import checksums
from determined_llm.utils.errors import UserError
from determined_llm.utils.own_functions import load_function
from tests.local.test_search import choice, outcomes, search  # noqa: F401
from tests.parallel.test_deepspeed import using
from tests.support import faults, tiny
from tests.support.processes import detllm

GRPO = {
    "task": "grpo",
    "grpo": {"num_generations": 2, "max_completion_length": 3},
    "rewards": {"own": {"function": "own.py:reward"}},
}
AS_GRPO = [f"{key}={value}" for key, value in GRPO.items()]
AS_GRPO += ["searcher.metric=eval_reward", "searcher.smaller_is_better=false"]
BY_REWARD = {"name": "grid", "metric": "eval_reward", "smaller_is_better": False}
TIMEOUT = "training.ddp_timeout=5"


def write_reward(folder, *lines):
    """Unless the lines return, the first answer to each prompt earns 0 and the second 1."""
    body = "".join(f"    {line}\n" for line in (*lines, "return [0, 1]"))
    header = "import os, sys, time\ndef reward(completions, trainer_state):\n"
    (folder / "own.py").write_text(header + body)


def signal_self(number):
    os.kill(os.getpid(), number)


def exit_natively():
    ctypes.CDLL(None)._exit(0)


def test_a_killed_rank_is_named(run):
    result = run("run", slots=2, fault=(faults.kill_last_rank, 2))
    assert result.status == 137 and "Traceback" not in result.stderr
    assert "Rank 1 of 2 was killed by SIGKILL" in result.stderr and "memory" in result.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("action", "status", "phrase"),
    [
        ((signal_self, signal.SIGSEGV), 139, "Rank 1 of 2 was killed by SIGSEGV"),
        ((divmod, 1, 0), 1, "Rank 1 of 2 crashed with exit status 1"),
        ((exit_natively,), 2, "Rank 1 of 2 has died"),
    ],
)
def test_a_rank_that_crashes_is_named(run, action, status, phrase):
    result = run("run", slots=2, fault=(faults.on_last_rank, 2, *action))
    assert result.status == status and phrase in result.stderr


@pytest.mark.parametrize("rank", tiny.slow_except([1], [0, 1]))
def test_a_reward_that_hangs_ends_the_job(run, tmp_path, rank):
    write_reward(tmp_path, f"time.sleep(999 * (os.environ['RANK'] == '{rank}'))")
    run("run", *AS_GRPO, TIMEOUT, slots=2).refused(f"Rank {rank} of 2 hung", "ddp_timeout")


@pytest.mark.slow
@pytest.mark.parametrize("backend", [[], using("zero2"), ["training.fsdp=true"]], ids=str)
def test_a_rank_that_hangs_in_a_pass_ends_the_job(run, backend):
    hang = (faults.on_last_rank, 2, time.sleep, 99)
    run("run", *backend, TIMEOUT, slots=2, fault=hang).refused("Rank 1 of 2 hung")


def hash_slowly():
    original, pauses = checksums.hash_files, [7]

    def hash_files(folder, names):
        if "optimizer.pt" in names and pauses:
            time.sleep(pauses.pop())
        return original(folder, names)

    checksums.hash_files = hash_files


@pytest.mark.slow
def test_the_chief_may_store_a_checkpoint_for_longer_than_the_timeout(run):
    run("run", TIMEOUT, "training.max_steps=1", slots=2, fault=(hash_slowly,)).ok()


@pytest.mark.parametrize(
    "ending", ["sys.exit()", "sys.exit(3)", "sys.exit('bye')", "os._exit(0)", "raise GeneratorExit"]
)
@pytest.mark.parametrize("indent", ["", "    "], ids=["at import", "at a call"])
def test_an_exit_in_a_function_is_an_error_that_names_its_line(tmp_path, ending, indent):
    (tmp_path / "own.py").write_text(f"import os, sys\ndef score():\n    pass\n{indent}{ending}")
    real = os._exit
    with pytest.raises(UserError, match=r"own\.py, line 4 ended the job"):
        load_function(f"{tmp_path}/own.py:score", "key")()
    assert os._exit is real


def test_an_interrupt_in_a_function_stays_one(tmp_path):
    (tmp_path / "own.py").write_text("def score(): raise KeyboardInterrupt")
    with pytest.raises(KeyboardInterrupt):
        load_function(f"{tmp_path}/own.py:score", "key")()


MODULE = """\
import os, sys, torch
class Mlp(torch.nn.Linear):
    def __init__(self, config):
        super().__init__(config.hidden_size, config.hidden_size)
        {built}
    def forward(self, hidden):
        {called}
        return super().forward(hidden)
"""


@pytest.mark.parametrize(
    ("command", "built", "called", "line"),
    [("run", "pass", "os._exit(0)", 7), ("check", "sys.exit()", "pass", 5)],
)
def test_an_exit_in_a_module_is_an_error(tmp_path, model_dir, command, built, called, line):
    (tmp_path / "own.py").write_text(MODULE.format(built=built, called=called))
    model = {"name": str(model_dir), "modules": {"model.layers.*.mlp": "own.py:Mlp"}}
    file = tiny.write_experiment(tmp_path / "job.yaml", tiny.job(tmp_path, model_dir, model=model))
    flags = ["--local"] if command == "check" else []
    detllm(command, file, *flags, cwd=tmp_path).refused(f"own.py, line {line} ended the job")


def test_only_a_trial_with_a_result_wins(search, tmp_path):  # noqa: F811
    """All the others would rank first, by the reward that they had before they ended."""
    (tmp_path / "own.py").write_text(
        "import ctypes, os, sys\n"
        "def ending(action):\n"
        "    return lambda trainer_state: action() if trainer_state.global_step else [8, 9]\n"
        "exits = ending(sys.exit)\n"
        "vanishes = ending(lambda: ctypes.CDLL(None)._exit(0))\n"
        "killed = ending(lambda: os.kill(os.getpid(), 9))\n"
        "def flat(): return [9, 9]\n"
        "def sound(): return [0, 1]\n"
    )
    names = ("exits", "vanishes", "killed", "flat", "sound")
    rewards = {"own": {"function": choice(*(f"{tmp_path}/own.py:{name}" for name in names))}}
    training = {"learning_rate": 1e-3, "max_steps": 2}
    job = GRPO | {"rewards": rewards, "training": training}
    log = search(BY_REWARD, "--config", "max_restarts=0", **job).ok().stderr
    assert outcomes(tmp_path / "search") == ["failed"] * 4 + ["completed"]
    assert RunFolder(tmp_path / "search").state()["best_trial"] == 5
    for cause in ("line 3 ended the job", "before it had a result", "by SIGKILL", "never had a"):
        assert cause in log


@pytest.mark.slow
def test_a_search_names_the_rank_of_a_trial_that_died(search):  # noqa: F811
    flags = ("--config", "max_restarts=1", "--config", "resources.slots_per_trial=2")
    one = {"name": "random", "metric": "eval_loss", "max_trials": 1}
    result = search(one, *flags, before=functools.partial(faults.kill_last_rank, 2))
    result.refused("Trial 1 restarts. Rank 1 of 2", "The first: Rank 1 of 2 was killed by SIGKILL")


@pytest.mark.parametrize("has_signal", [False, True])
def test_grpo_remembers_whether_it_ever_had_a_signal(run, tmp_path, has_signal):
    write_reward(tmp_path, f"if trainer_state.global_step or not {has_signal}: return [1, 1]")
    job = (*AS_GRPO, "training.max_steps=3", "grpo.num_iterations=2")
    run("run", *job, launch=functools.partial(detllm, env={PAUSE_VARIABLE: "1"})).ok()
    result = run("run", *job)
    assert tiny.resumes(tmp_path / "run") == [1]
    if has_signal:
        result.ok()
    else:
        result.refused("never had a signal")
        run("run", *job).refused("never had a signal")
    assert (tmp_path / "run/model").exists() == has_signal

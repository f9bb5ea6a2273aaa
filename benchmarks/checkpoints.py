"""The time and the bytes of a tiny job's checkpoint, after 100 and after 100,000 logged steps."""

import multiprocessing
import statistics
import sys
import tempfile
import time
from pathlib import Path

from determined_llm import cli
from determined_llm.callback.session import Session
from determined_llm.records.run_folder import RunFolder
from determined_llm.storage.files import file_sizes
from tests.support import tiny

COUNTS = (100, 100_000)
STEPS = 7


def run_after(logged_steps: int, folder: Path) -> None:
    """Run a job that saves at every step, as if it had logged so many steps before its first."""
    began = Session.train_began
    housekeeping = Session._housekeeping
    seconds: dict[int, float] = {}

    def begin_with_history(session: Session) -> None:
        began(session)
        for step in range(-logged_steps, 0):
            logged = {"loss": 1 / step, "grad_norm": 3 / step, "learning_rate": 7 / step}
            speed = {"tokens": step, "tokens_per_second": 9 / step, "mfu": 11 / step}
            session.trial.report("training", step, logged | speed)
            session.trainer.state.log_history.append(logged | {"step": step})

    def timed(session: Session, original: object) -> None:
        started = time.process_time()
        housekeeping(session, original)
        step = session.trainer.state.global_step
        seconds[step] = seconds.get(step, 0) + time.process_time() - started

    Session.train_began = begin_with_history
    Session._housekeeping = timed
    training = {"max_steps": STEPS, "save_steps": 1, "logging_steps": 1}
    job = tiny.job(folder, tiny.save_model(folder / "model"), training=training)
    file = tiny.write_experiment(folder / "job.yaml", job)
    cli.app(["run", str(file), "--out", str(folder / "run")], standalone_mode=False)
    last = RunFolder(folder / "run").saved_checkpoints()[STEPS]
    size = sum(file_sizes(last).values())
    milliseconds = 1000 * statistics.median(seconds.values())
    print(f"After {logged_steps:,} steps: {milliseconds:.0f} ms of CPU, {size / 1e3:,.0f} kB")
    sys.stdout.flush()


if __name__ == "__main__":
    for count in COUNTS:
        with tempfile.TemporaryDirectory() as scratch:
            context = multiprocessing.get_context("fork")
            process = context.Process(target=run_after, args=(count, Path(scratch)))
            process.start()
            process.join()
            if process.exitcode:
                sys.exit(process.exitcode)

"""Runs the GPU tests and then the GPU benchmarks in parts, with no network and no installation.

Each part is ended before 9 minutes, and its failure ends no other part. Parts that the output
folder knows are skipped, so the same command goes on where it stopped. That folder gets three
files, which grow as results come: parts.jsonl, results.jsonl and log.txt.
"""

# It runs before the carried packages are on the path, so it imports only the standard library.
import argparse
import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PART_SECONDS = 8.5 * 60
_MOST_TEST_WORKERS = 12
_CORE = "test_kernels or test_each_method"
_OPTIONS = "test_each_option"
TEST_PARTS = {
    "core-tests": _CORE,
    "other-tests": f"not ({_CORE} or {_OPTIONS})",
    "option-tests": f"{_OPTIONS} and not ({_CORE})",
}
"""pytest's `-k` for each part of the tests. Every test is in exactly one."""
BENCHMARKS = ("lora", "pretraining", "generation", "grpo", "checkpointed-lora", "qlora")
PARTS = (*TEST_PARTS, *BENCHMARKS)
"""The most valuable comes first."""


def command_of(part: str, results: Path, tiny: bool) -> list[str]:
    """Return the command that runs a part, and adds what it finds to the file `results`."""
    if part in BENCHMARKS:
        flags = ["--only", part, "--out", str(results), *(["--tiny"] if tiny else [])]
        return [sys.executable, "-m", "benchmarks.gpu", *flags]
    workers = min(_MOST_TEST_WORKERS, len(os.sched_getaffinity(0)))
    return [
        sys.executable, "-m", "pytest", "tests/gpu", "-m", "gpu", "-k", TEST_PARTS[part],
        "-n", str(workers), "-v", "-rs", "-p", "benchmarks.pytest_results", f"--results={results}",
    ]  # fmt: skip


def _environment(part: str, scratch: str) -> dict[str, str]:
    variables = {
        "PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "runs/packages")]),
        "PYTHONUNBUFFERED": "1",
        "HF_HUB_OFFLINE": "1",
        "USE_HUB_KERNELS": "0",  # By default, transformers would download kernels for a model.
        "TMPDIR": scratch,  # A part that is ended would otherwise leave its models on the disk.
        "TORCHINDUCTOR_CACHE_DIR": str(ROOT / "runs/compiled"),
    }
    if part in TEST_PARTS:
        # Each of the test workers compiles, so a pool for each would swamp the cores.
        variables |= {"DETLLM_TEST_GPU": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    return os.environ | variables


def run_part(part: str, out: Path, tiny: bool) -> str:
    """Run a part, end all of its processes, and return "passed", "failed" or "out of time"."""
    with tempfile.TemporaryDirectory() as scratch, (out / "log.txt").open("a") as log:
        print(f"\n===== {part} =====", file=log, flush=True)
        process = subprocess.Popen(
            command_of(part, out / "results.jsonl", tiny),
            cwd=ROOT,
            env=_environment(part, scratch),
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        try:
            return "failed" if process.wait(PART_SECONDS) else "passed"
        except subprocess.TimeoutExpired:
            return "out of time"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def _outcomes(file: Path) -> dict[str, str]:
    lines = file.read_text().splitlines() if file.exists() else []
    return {entry["part"]: entry["outcome"] for entry in map(json.loads, lines)}


def main(arguments: list[str]) -> int:
    """Run the parts that the command line asks for. Return 1 if any of them did not pass."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"Run these, even again: {', '.join(PARTS)}.")
    parser.add_argument("--out", type=Path, default=Path("gpu-results"), help="The output folder.")
    parser.add_argument("--next", action="store_true", help="Run only the first remaining part.")
    parser.add_argument("--tiny", action="store_true", help="Rehearse, also without a GPU.")
    options = parser.parse_args(arguments)
    for part in options.parts:
        if part not in PARTS:
            parser.error(f"there is no part {part}. Choose from {', '.join(PARTS)}.")
    out = options.out.resolve()
    out.mkdir(parents=True, exist_ok=True)
    known = _outcomes(out / "parts.jsonl")
    waiting = options.parts or [part for part in PARTS if part not in known]

    status = 0
    for part in waiting[:1] if options.next else waiting:
        print(f"{part}: running. Its output goes to {out / 'log.txt'}.", flush=True)
        started = time.monotonic()
        outcome = run_part(part, out, options.tiny)
        seconds = round(time.monotonic() - started)
        with (out / "parts.jsonl").open("a") as stream:
            print(json.dumps({"part": part, "outcome": outcome, "seconds": seconds}), file=stream)
        print(f"{part}: {outcome}, after {seconds} s.", flush=True)
        if outcome != "passed":
            status = 1
    known = _outcomes(out / "parts.jsonl")
    for part in PARTS:
        print(f"  {part}: {known.get(part, 'not run')}")
    return status


if __name__ == "__main__":
    # Exit by an exception on SIGTERM, so that the running part is ended too.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    sys.exit(main(sys.argv[1:]))

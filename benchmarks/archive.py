"""Packs the project, and the packages that a bare PyTorch host lacks, for a host with no network.

Unpacked there, the archive runs by `python detllm-gpu/benchmarks/offline.py`.
"""

import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import typer

ROOT = Path(__file__).resolve().parents[1]
TOP_FOLDER = "detllm-gpu"
LIMIT_MIB = 60
CARRIED = (
    "accelerate", "annotated-types", "appdirs", "bitsandbytes", "charset-normalizer", "datasets",
    "deepspeed", "determined", "dill", "filelock", "hjson", "httpcore2", "httpx2",
    "huggingface-hub", "hypothesis", "jsonschema", "jsonschema-specifications", "liger-kernel",
    "llguidance", "multiprocess", "peft", "pydantic", "pydantic-core", "pytest-timeout",
    "referencing", "requests", "rpds-py", "ruamel-yaml", "safetensors", "sortedcontainers",
    "tokenizers", "torchao", "transformers", "trl", "truststore", "typing-inspection", "urllib3",
    "xxhash",
)  # fmt: skip
"""The packages that travel, without their dependencies. docs/contributing.md lists the host's."""


def _install_packages(folder: Path, python: str, cuda: str) -> None:
    uv = Path(sys.executable).with_name("uv")
    host = ("--python-version", python, "--python-platform", "x86_64-manylinux_2_31")
    pins = ("-c", ROOT / "constraints.txt")
    command = [uv, "pip", "install", "--quiet", "--no-deps", *host, "--target", folder, *pins]
    # A build here would be for this machine. DeepSpeed has no wheel, but it compiles nothing.
    wheels = [f"--only-binary={name}" for name in CARRIED if name != "deepspeed"]
    subprocess.run([*command, *wheels, *CARRIED], check=True)
    # bitsandbytes has a build for every CUDA and ROCm release, which together exceed the limit.
    builds = set((folder / "bitsandbytes").glob("libbitsandbytes_*.so"))
    kept = {folder / f"bitsandbytes/libbitsandbytes_{name}.so" for name in ("cpu", f"cuda{cuda}")}
    if not kept <= builds:
        known = ", ".join(sorted(build.stem.partition("_")[2] for build in builds))
        raise SystemExit(f"--cuda: bitsandbytes has no build cuda{cuda}. It has {known}.")
    for build in builds - kept:
        build.unlink()


def _project_files() -> list[str]:
    """List the files that git tracks or would track, as they are now, with uncommitted changes."""
    command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    listed = subprocess.run(command, cwd=ROOT, check=True, capture_output=True, text=True).stdout
    return [name for name in listed.split("\0") if (ROOT / name).is_file()]


def main(
    out: Path = Path("runs/detllm-gpu.tar.gz"), python: str = "3.12", cuda: str = "130"
) -> None:
    """Write the archive. `python` and `cuda` are the host's: 130 stands for CUDA 13.0."""
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        packages = Path(scratch, "packages")
        _install_packages(packages, python, cuda)
        packed = Path(scratch, "archive.tar.gz")
        # uv may link one file under several names, and `dereference` stores each as a plain file.
        with tarfile.open(packed, "w:gz", compresslevel=6, dereference=True) as archive:
            for name in _project_files():
                archive.add(ROOT / name, f"{TOP_FOLDER}/{name}")
            archive.add(packages, f"{TOP_FOLDER}/runs/packages")
        size = packed.stat().st_size / 2**20
        if size >= LIMIT_MIB:
            raise SystemExit(
                f"The archive has {size:.0f} MiB, and the limit is {LIMIT_MIB}. Have git ignore "
                "large files, or shorten `CARRIED`."
            )
        shutil.move(packed, out)
    print(f"Wrote {out}, of {size:.1f} MiB. On the host, run:")
    print(f"  tar xf {out.name} && python {TOP_FOLDER}/benchmarks/offline.py")


if __name__ == "__main__":
    typer.run(main)

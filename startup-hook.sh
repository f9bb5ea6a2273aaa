# Determined sources this in every container, before the entrypoint. It echoes each command to the
# trial's log, so never put a secret here.

python3 - <<'PYTHON'
import importlib.metadata
import os
import re
import subprocess
import sys


def refuse(found):
    sys.exit(
        "detllm: error: this image has %s, and determined-llm needs Python 3.11 and torch 2.11 or "
        "later. Set environment.image to pytorch/pytorch:2.13.0-cuda13.0-cudnn9-runtime, or to an "
        "image built from the Dockerfile." % found
    )


if sys.version_info < (3, 11):
    refuse("Python %d.%d" % sys.version_info[:2])
with open("requirements.txt") as stream:
    requirements = [
        requirement.partition("#")[0].strip()
        for requirement, _, pattern in (line.partition("# if:") for line in stream)
        if re.search(pattern.strip(), os.environ.get("DET_EXPERIMENT_CONFIG", ""))
    ]
try:
    torch = importlib.metadata.version("torch")
except importlib.metadata.PackageNotFoundError:
    pass
else:
    if tuple(map(int, torch.split(".")[:2])) < (2, 11):
        refuse("torch " + torch)
    # The image's own build matches its CUDA libraries.
    requirements = [line for line in requirements if not line.startswith("torch==")]

install = [sys.executable, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
if sys.prefix == sys.base_prefix:
    install += ["--user", "--no-warn-script-location"]
sys.exit(subprocess.call(install + [line for line in requirements if line]))
PYTHON

# Lets scripts in subfolders import the uploaded package.
export PYTHONPATH="$PWD${PYTHONPATH:+:$PYTHONPATH}"

"""Names the machine, and adds each result to a JSON Lines file as soon as it is known."""

import datetime
import json
import os
import platform
import re
from pathlib import Path
from typing import Any


def processor() -> str:
    """Describe the processor, such as "AMD EPYC (family 26, model 2), 2 cores, with AVX-512"."""
    cpuinfo = Path("/proc/cpuinfo")
    text = cpuinfo.read_text() if cpuinfo.exists() else ""
    fields = dict(re.findall(r"^(.+?)\s*: (.*)$", text, re.MULTILINE))
    if "model name" not in fields:
        return f"{platform.processor() or platform.machine()}, {os.cpu_count()} cores"
    # A virtual machine may hide the processor's full name, but not these two numbers.
    generation = f"family {fields.get('cpu family')}, model {fields.get('model')}"
    cores = len(os.sched_getaffinity(0))
    vectors = "with" if "avx512f" in fields.get("flags", "").split() else "without"
    return f"{fields['model name']} ({generation}), {cores} cores, {vectors} AVX-512"


def record(file: Path, result: dict[str, Any]) -> None:
    """Add a line to the file, so that a later failure or interruption cannot lose the result."""
    file.parent.mkdir(parents=True, exist_ok=True)
    now = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
    with file.open("a") as stream:
        print(json.dumps(result | {"time": now}), file=stream)

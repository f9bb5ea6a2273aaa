"""Adds a GGUF file to an export, through llama.cpp's own converter and quantizer."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from determined_llm.config.inference import Export
from determined_llm.models.loading import ModelSpec
from determined_llm.models.modelfile import write_modelfile
from determined_llm.utils import outages
from determined_llm.utils.errors import UserError

_SECTION = "hyperparameters.export"
_CONVERTER = "convert_hf_to_gguf.py"
_FILE = "model.gguf"
# The converter writes these types itself. All others also need `llama-quantize`.
_WITHOUT_QUANTIZER = ("f32", "f16", "bf16", "q8_0")


class Gguf:
    """Converts an export to the GGUF type that the job's `export.gguf` names.

    The constructor raises `UserError` if a needed llama.cpp program is missing, so that the export
    fails before any work is done.
    """

    def __init__(self, settings: Export) -> None:
        self._kind = str(settings.gguf).lower()
        named = settings.llama_cpp or os.environ.get("LLAMA_CPP")
        self._source = Path(named or "").expanduser()
        if not named or not (self._source / _CONVERTER).is_file():
            found = f"{named} has no {_CONVERTER}" if named else "it needs llama.cpp's source"
            raise UserError(
                f"{_SECTION}.gguf: {found}. Run `git clone --depth 1 "
                "https://github.com/ggml-org/llama.cpp`, and name that folder with `--llama-cpp`, "
                "`export.llama_cpp` or LLAMA_CPP."
            )
        places = [str(self._source / each) for each in ("build/bin", "bin", "")]
        self._quantizer = shutil.which(
            "llama-quantize", path=os.pathsep.join([*places, *os.get_exec_path()])
        )
        if self._kind not in _WITHOUT_QUANTIZER:
            self._check_quantizer()

    def _check_quantizer(self) -> None:
        if not self._quantizer:
            raise UserError(
                f"{_SECTION}.gguf: {self._kind} needs llama-quantize, in {self._source}/build/bin "
                "or on the PATH. Build or install llama.cpp, or use "
                f"{', '.join(_WITHOUT_QUANTIZER)}."
            )
        usage = subprocess.run([self._quantizer, "--help"], capture_output=True, text=True)
        if self._kind.upper() not in (usage.stdout + usage.stderr).split():
            raise UserError(
                f"{_SECTION}.gguf: llama-quantize has no type {self._kind}. Try q4_k_m."
            )

    def add_to(self, folder: Path, spec: ModelSpec) -> None:
        """Write `model.gguf`, and a Modelfile for Ollama, into an export's finished folder."""
        is_direct = self._kind in _WITHOUT_QUANTIZER
        target = folder / _FILE
        whole = target if is_direct else folder / "whole.gguf"
        options = ["--outfile", whole, "--outtype", self._kind if is_direct else "bf16"]
        options += ["--model-name", "model"]
        _run([sys.executable, self._source / _CONVERTER, folder, *options], folder)
        if not is_direct:
            _run([self._quantizer, whole, target, self._kind.upper()], folder)
            whole.unlink()
        write_modelfile(folder, _FILE, spec.tokenizer)


def _run(command: list[object], folder: Path) -> None:
    result = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, errors="replace"
    )
    if result.returncode:
        said = " ".join(result.stderr.strip().splitlines()[-2:])
        problem = f"{_SECTION}.gguf: llama.cpp failed: {said[-500:]}"
        # Wrap the message in an OSError, so that `outages.explain` can recognize a full disk.
        failure = OSError(None, said, str(folder))
        raise outages.explain(failure, problem, "Try a newer copy of it.")

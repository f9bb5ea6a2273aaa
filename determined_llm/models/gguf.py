"""Adds a GGUF file to an export, through llama.cpp's own converter and quantizer."""

import contextlib
import copy
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from determined_llm.config.inference import Export
from determined_llm.models.gguf_tokenizer import is_sentencepiece, was_made_here, write_tokenizer
from determined_llm.models.loading import ModelSpec
from determined_llm.models.modelfile import write_modelfile
from determined_llm.records.job_file import read_job_file
from determined_llm.rendering.records import Chat
from determined_llm.rendering.templates import Template, adds_bos
from determined_llm.utils import outages
from determined_llm.utils.errors import UserError

_SECTION = "hyperparameters.export"
_CONVERTER = "convert_hf_to_gguf.py"
_FILE = "model.gguf"
# The converter writes these types itself. All others also need `llama-quantize`.
_WITHOUT_QUANTIZER = ("f32", "f16", "bf16", "q8_0")
_WITHOUT_GGUF = "Remove `gguf`, and serve the export with vLLM or transformers."
_SAMPLE = "Where is my parcel? It left Hamburg on 12 May, and hasn't come.\n\nPlease look."


class Gguf:
    """Converts an export to the GGUF type that the job's `export.gguf` names.

    The constructor raises `UserError` if a needed llama.cpp program is missing, and `check` raises
    it if llama.cpp cannot take the model. So the export fails before any work is done.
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
        self._quantizer = self._find("llama-quantize")
        if self._kind not in _WITHOUT_QUANTIZER:
            self._check_quantizer()

    def _find(self, program: str) -> str | None:
        places = [str(self._source / each) for each in ("build/bin", "bin", "")]
        return shutil.which(program, path=os.pathsep.join([*places, *os.get_exec_path()]))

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

    def check(self, spec: ModelSpec) -> None:
        """Raise `UserError` if llama.cpp cannot take this model's architecture or its tokenizer.

        The converter is tried on the config and the tokenizer alone, so no weights are read. If
        `llama-tokenize` is installed, it must also give a sample prompt the tokens of `infer`.
        """
        trained = read_job_file(spec.location.adapter or Path(spec.location.weights))
        if "picture_features" in trained.get("paths", {}):
            raise UserError(
                f"{_SECTION}.gguf: {spec.settings.name} was tuned on pictures, and the file would "
                "hold only its language model. Remove `gguf`, and convert the export with "
                "llama.cpp's own converter, which has `--mmproj` for the tower."
            )
        if was_made_here(spec.tokenizer):
            raise UserError(
                f"{_SECTION}.gguf: the tokenizer of {spec.settings.name} is newly trained or "
                f"merged, and llama.cpp would split text in another way. {_WITHOUT_GGUF}"
            )
        with _converter_input(spec) as folder:
            _write_config(spec, folder)
            vocabulary = folder / "vocabulary.gguf"
            command = self._conversion(spec, folder, vocabulary, "f32")
            problem = f"llama.cpp cannot convert {spec.settings.name}"
            remedy = (
                "It takes only the architectures and tokenizers that it knows. Try a newer copy of "
                "it, or remove `gguf`."
            )
            _run([*command, "--vocab-only"], folder, problem, remedy)
            program = self._find("llama-tokenize")
            if program:
                _compare_tokens(spec, program, vocabulary)

    def add_to(self, folder: Path, spec: ModelSpec) -> None:
        """Write `model.gguf`, and a Modelfile for Ollama, into an export's finished folder."""
        is_direct = self._kind in _WITHOUT_QUANTIZER
        target = folder / _FILE
        whole = target if is_direct else folder / "whole.gguf"
        with _converter_input(spec) as source:
            for file in folder.iterdir():
                if not (source / file.name).exists():
                    (source / file.name).symlink_to(file.resolve())
            _run(self._conversion(spec, source, whole, self._kind if is_direct else "bf16"), folder)
        if not is_direct:
            _run([self._quantizer, whole, target, self._kind.upper()], folder)
            whole.unlink()
        write_modelfile(folder, _FILE, spec.tokenizer)

    def _conversion(self, spec: ModelSpec, source: Path, target: Path, kind: str) -> list[object]:
        """Return the command that converts the folder `source` to a GGUF file of this type."""
        # Phi-3's special tokens swallow the white space after them. llama.cpp goes by the name.
        is_phi3 = spec.config.model_type == "phi3" and is_sentencepiece(spec.tokenizer)
        name = "phi3" if is_phi3 else "model"
        options = ["--outfile", target, "--outtype", kind, "--model-name", name]
        return [sys.executable, self._source / _CONVERTER, source, *options]


@contextlib.contextmanager
def _converter_input(spec: ModelSpec) -> Iterator[Path]:
    """Yield a temporary folder with the converter's form of the tokenizer, which no export has."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "model")  # The converter puts the folder's name in the metadata.
        write_tokenizer(spec.tokenizer, folder)
        yield folder


def _write_config(spec: ModelSpec, folder: Path) -> None:
    """Write the `config.json` that the export will have, without loading the weights."""
    model = spec.without_weights()
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__]
    if hasattr(config, "quantization_config"):
        del config.quantization_config
    if spec.location.tokenizer != spec.location.weights:  # The embeddings grow to fit new tokens.
        text = config.get_text_config()
        text.vocab_size = max(text.vocab_size, len(spec.tokenizer))
    config.save_pretrained(folder)


def _compare_tokens(spec: ModelSpec, program: str, vocabulary: Path) -> None:
    """Raise `UserError` unless `llama-tokenize` gives a sample prompt the tokens of `infer`."""
    tokenizer = spec.tokenizer
    if tokenizer.chat_template:
        chat = Chat([{"role": "user", "content": _SAMPLE}])
        ours = spec.renderer().prompt(chat).input_ids.tolist()
        template = Template(tokenizer)
        text = template.render(template.text, chat.messages, to_reply=True)
    else:
        ours = spec.text_renderer.text_prompt(_SAMPLE).input_ids.tolist()
        text = _SAMPLE
    if adds_bos(tokenizer):  # The servers remove it from the text, as llama.cpp adds its own.
        text = text.removeprefix(tokenizer.bos_token)
    command = [program, "--model", vocabulary, "--ids", "--no-escape", "--prompt", text]
    theirs = json.loads(_run(command, vocabulary.parent).splitlines()[-1])
    if theirs != ours:
        same = len(os.path.commonprefix([ours, theirs]))  # noqa: RUF071 - tokens, not paths
        wanted = tokenizer.convert_ids_to_tokens(ours[same : same + 3])
        given = tokenizer.convert_ids_to_tokens(theirs[same : same + 3])
        raise UserError(
            f"{_SECTION}.gguf: llama.cpp would give {spec.settings.name} other tokens than it was "
            f"trained on: {given} in place of {wanted} in a sample prompt. {_WITHOUT_GGUF}"
        )


def _run(
    command: list[object],
    folder: Path,
    problem: str = "llama.cpp failed",
    remedy: str = "Try a newer copy of it.",
) -> str:
    """Run one of llama.cpp's programs, which writes to `folder`, and return what it prints."""
    result = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, errors="replace"
    )
    if result.returncode:
        said = " ".join(result.stderr.strip().splitlines()[-2:])
        # Wrap the message in an OSError, so that `outages.explain` can recognize a full disk.
        failure = OSError(None, said, str(folder))
        message = f"{_SECTION}.gguf: {problem}: {said[-500:].strip(' .')}."
        raise outages.explain(failure, message, remedy)
    return result.stdout

"""`detllm init`: writes a self-contained experiment folder that runs locally and on a cluster.

The folder starts from a recipe, which is one of the example experiment files shipped with this
package. It also gets a copy of the package, since `det` uploads the folder to run it on a cluster.
In this module, `job` is the raw `hyperparameters` mapping of a recipe.
"""

import io
import itertools
import os
import re
import runpy
import shutil
from pathlib import Path
from typing import Any

import ruamel.yaml

from determined_llm.cli.starter_pictures import has_pictures, pictures_to_copy, use_picture_model
from determined_llm.cli.starter_pipeline import write_pipeline
from determined_llm.config.experiment import read_config
from determined_llm.config.tasks import TASKS
from determined_llm.data.reading.prompts import PromptTemplate
from determined_llm.records.places import is_run_folder, refuse_taken_place
from determined_llm.runtime.detignore import IGNORE_FILE, pattern_for
from determined_llm.storage import files
from determined_llm.storage.listing import LISTING_FILE
from determined_llm.utils.console import log, printable
from determined_llm.utils.errors import UserError, near_match

_PACKAGE = Path(__file__).parents[1]
_SCHEMA = "experiment.schema.json"
_ALWAYS_COPIED = (IGNORE_FILE, "deepspeed_configs", _SCHEMA)
_SHIPPED_PATH = re.compile(r"(?<=[ \"])(?:experiments|examples|searchers)/[\w/.-]+")
_SAMPLE_ROWS = 300
# The room for a user's file within Determined's upload limit, after our own files.
_MAX_BYTES_TO_COPY = 80 * 2**20


def _shipped() -> Path:
    """Return the folder with the recipes: the checkout, or a folder inside an installed wheel."""
    for root in (_PACKAGE.parent, _PACKAGE / "recipes"):
        if (root / "searchers").is_dir() and (root / _SCHEMA).is_file():
            return root
    raise UserError("This copy of the package has no recipes. Use the installed `detllm` command.")


def recipes() -> dict[str, Path]:
    """Return the path of each shipped experiment file, by its name without `.yaml`."""
    root = _shipped()
    paths = [
        root / "const.yaml",
        *sorted(root.glob("examples/**/*.yaml")),
        *sorted(root.glob("experiments/**/*.yaml")),
        *sorted(root.glob("searchers/*.yaml")),
    ]
    return {path.stem: path for path in paths}


def create(
    target: Path, recipe: str, model: str | None, data: Path | None, columns: dict[str, str]
) -> bool:
    """Write the experiment folder `target` from a recipe, with the user's model and data if given.

    The experiment file is always named `const.yaml`. `columns` maps roles, such as `prompt`, to the
    names of columns in `data`.

    Return False if the job cannot read the first rows of `data` with these settings, and otherwise
    True. The folder is written in both cases, so that the user can correct it. Raise `UserError`
    for invalid arguments, such as an unknown recipe.
    """
    known = recipes()
    name = Path(recipe).stem
    if name not in known:
        hint = near_match(name, known) or f" The recipes are {', '.join(known)}."
        raise UserError(f"--recipe: there is none called {recipe}.{hint}")
    refuse_taken_place(target)
    if data and not data.exists():
        raise UserError(f"--data: there is no file or folder {data}.")
    if columns and not data:
        raise UserError("--column: it describes your own file. Name that with --data.")
    yaml = ruamel.yaml.YAML()  # It keeps the comments.
    yaml.width = 200
    yaml.preserve_quotes = True
    yaml.indent(mapping=2, sequence=4, offset=2)
    config = yaml.load(known[name].read_text(encoding="utf-8"))

    with files.filling_folder(target) as folder:
        if model or data:
            config["name"] = target.resolve().name
            # Drop the header comment, which describes the recipe's own model and data.
            config.ca.comment = None
        job = config["hyperparameters"]
        if model:
            _set_model(job, model, folder)
        if data:
            _use_own_data(job, data, columns, folder, picks_model=not model)
        stream = io.StringIO()
        yaml.dump(config, stream)
        text = stream.getvalue()
        (folder / "const.yaml").write_text(
            f"# yaml-language-server: $schema={_SCHEMA}\n{text}", encoding="utf-8"
        )
        _copy_earlier_recipes(name, text, folder)
        root = _shipped()
        for needed in _ALWAYS_COPIED:
            copy(root / needed, folder / needed)
        _copy_named(list(folder.glob("*.yaml")), root, folder)
        if name == "callback_only":
            copy(root / "experiments/support", folder / "experiments/support")
        _draw_pictures(root, folder)
        _mark_as_wanted(folder)
        copy_program(folder)
        write_pipeline(read_config(folder / "const.yaml"), known, folder)
    if data and "data" in job:
        return _preview_data(job, data)
    return True


def _copy_earlier_recipes(name: str, text: str, folder: Path) -> None:
    """Copy the recipes that must run before the recipe `name`, whose YAML is `text`.

    These are the recipes whose file name or run folder (`runs/NAME`) appears in `text`.
    """
    for other, path in recipes().items():
        run_name = re.search(r"^name: (.+)", path.read_text(encoding="utf-8"), re.MULTILINE)
        is_named = other != "const" and f" {other}.yaml" in text
        reads_its_run = run_name and f" runs/{run_name[1]}" in text
        if other != name and (is_named or reads_its_run):
            stem = "demo" if other == "const" else other  # const.yaml is the new job itself.
            copy(path, folder / f"{stem}.yaml")


def _draw_pictures(root: Path, folder: Path) -> None:
    """Draw the pictures of the sample rows that were copied. We ship scripts, and no pictures."""
    for script in root.glob("experiments/*/draw.py"):
        copied = folder / script.relative_to(root)
        if copied.parent.is_dir():
            copy(script, copied)
            runpy.run_path(str(copied), run_name="__main__")


def _mark_as_wanted(folder: Path) -> None:
    """Add `!PATH` lines to `.detignore` for copied data or models that earlier runs produced.

    Such results are normally kept out of the upload. The lines go first in the file, so that the
    rules which exclude credentials override them.
    """
    copies = [*folder.glob("data/*"), *folder.glob("models/*")]
    results = [path for path in copies if (path / LISTING_FILE).is_file() or is_run_folder(path)]
    wanted = "".join(f"!{pattern_for(path.relative_to(folder))}\n" for path in results)
    rules = folder / IGNORE_FILE
    files.write_text(rules, wanted + rules.read_text(encoding="utf-8"))


def _copy_named(configs: list[Path], root: Path, folder: Path) -> None:
    """Copy the shipped files that these experiment files refer to, following YAML recursively."""
    for config in configs:
        for needed in _SHIPPED_PATH.findall(config.read_text(encoding="utf-8")):
            if not (folder / needed).exists():
                copy(root / needed, folder / needed)
                if needed.endswith(".yaml"):
                    _copy_named([folder / needed], root, folder)


def copy_program(folder: Path) -> None:
    """Copy what a container needs into `folder`: the package, startup hook and requirements."""
    copy(_PACKAGE, folder / _PACKAGE.name)
    for name in ("startup-hook.sh", "requirements.txt"):
        copy(_shipped() / name, folder / name)


def _preview_data(job: Any, data: Path) -> bool:
    """Print how the job reads the data's first rows. Return False if it cannot read them.

    A problem is only a warning here, since the new file is where it is corrected.
    """
    from determined_llm.config.data import Source
    from determined_llm.config.job import Job
    from determined_llm.data.reading.rows import Row
    from determined_llm.data.reading.sources import open_source
    from determined_llm.data.tokens.row_kinds import row_kind

    task = Job.model_construct(task=job["task"], prepare_for=job.get("prepare_for")).data_task
    if not task.rows:
        return True
    section = job["data"]
    layouts = row_kind(task.rows).layouts(section.get("columns"), section.get("prompt_template"))
    try:
        items = open_source(Source(path=str(data)), "--data", "train").read(layouts.is_header)
        for row in itertools.islice(items, _SAMPLE_ROWS):
            if isinstance(row, Row):
                row_kind(task.rows).read(row, layouts)
    except UserError as error:
        log.warning("The job will be refused as it stands. %s", error)
        return False
    for line in layouts.describe():
        print(printable(f"{data}: {line}."))
    return True


def copy(source: Path, target: Path) -> None:
    """Copy one of our own files or folders, making the target's parents as needed."""
    target.parent.mkdir(parents=True, exist_ok=True)
    if source.is_dir():
        skipped = ("__pycache__", "recipes") if source == _PACKAGE else ("__pycache__",)
        shutil.copytree(source, target, ignore=shutil.ignore_patterns(*skipped), dirs_exist_ok=True)
    else:
        shutil.copyfile(source, target)


def copy_input(source: Path, target: Path) -> None:
    """Copy a user's file or folder with its permissions, so that private files stay private."""
    target.parent.mkdir(parents=True, exist_ok=True)
    if source.is_dir():
        target.mkdir(mode=0o700)
        ignore = shutil.ignore_patterns("__pycache__")
        shutil.copytree(source, target, ignore=ignore, dirs_exist_ok=True)
    else:
        target.touch(mode=0o600)
        shutil.copy2(source, target)


def _copy_or_reference(source: Path, folder: Path, under: str) -> str:
    """Copy a user's file or folder into `folder/under`, and return the path for the job to use.

    If `source` is too large to upload, or contains `folder`, it is not copied. Its absolute path is
    returned instead, and a cluster must mount it.
    """
    if _room_after(source, folder) < 0:
        return str(source.resolve())
    copy_input(source, folder / under / source.resolve().name)
    return f"{under}/{source.resolve().name}"


def _room_after(source: Path, folder: Path) -> int:
    """Return the bytes that may be copied besides `source`. Below 0, it cannot be copied itself."""
    if folder.resolve().is_relative_to(source.resolve()):
        return -1
    size = sum(files.file_sizes(source).values()) if source.is_dir() else source.stat().st_size
    return _MAX_BYTES_TO_COPY - size


def _copy_with_pictures(data: Path, columns: dict[str, str], folder: Path) -> str:
    """Do as `_copy_or_reference` does, for rows and the pictures that they name.

    The copies lie to each other as the originals do, so that the rows' relative paths still hold.
    """
    # A linked file's pictures lie beside the link, and not beside its target.
    data = data.resolve() if data.is_dir() else data.parent.resolve() / data.name
    room = _room_after(data, folder)
    pictures = pictures_to_copy(data, columns, room) if room >= 0 else None
    if pictures is None:
        return str(data)
    top = Path(os.path.commonpath([data.parent, *pictures]))
    for path in (data, *pictures):
        copy_input(path, folder / "data" / path.relative_to(top))
    return f"data/{data.relative_to(top).as_posix()}"


def _use_own_data(
    job: Any, data: Path, columns: dict[str, str], folder: Path, *, picks_model: bool
) -> None:
    """Bring the user's data into the folder, and make the job fit it.

    With `picks_model`, data that has pictures gets a model that reads them.
    """
    columns = columns or _columns_of_sample(job)
    # Rows that are copied would lose any picture that is not copied with them.
    if not has_pictures(data, columns, in_any_row=_room_after(data, folder) >= 0):
        _set_data(job, _copy_or_reference(data, folder, "data"), columns)
        return
    _set_data(job, _copy_with_pictures(data, columns, folder), columns)
    job.get("data", {}).pop("max_length", None)  # The recipe's limit left no room for a picture.
    if picks_model:
        use_picture_model(job)


def _columns_of_sample(job: Any) -> dict[str, str]:
    """Return the columns of a recipe with a prompt template, whose one placeholder is the prompt.

    The user's data is assumed to have the same names. Any other recipe gives `{}`.
    """
    template = job.get("data", {}).get("prompt_template")
    if not template:
        return {}
    (prompt,) = PromptTemplate(template, "data.prompt_template").names
    return {"prompt": prompt, **job["data"].get("columns", {})}


def _set_model(job: Any, model: str, folder: Path) -> None:
    name = _copy_or_reference(Path(model), folder, "models") if Path(model).is_dir() else model
    if isinstance(job.get("model"), str):
        job["model"] = name
    elif "name" in job.get("model", {}):
        job["model"]["name"] = name
    else:
        raise UserError("--model: this recipe loads no model. Leave it out, or choose another.")
    # These settings belong to the processor of the recipe's own model.
    if job.get("images", {}).pop("processor", None) and not job["images"]:
        del job["images"]


def _set_data(job: Any, path: str, columns: dict[str, str]) -> None:
    """Point the job at the user's data, and remove settings that suit only the recipe's data."""
    if "input" in job:
        job["input"] = {"path": path, "columns": columns} if columns else path
        return
    if "data" not in job:
        raise UserError("--data: this recipe reads no data. Leave it out, or choose another.")
    job["data"]["train"] = path
    job["data"].pop("validation", None)
    # Drop the settings that were chosen for the recipe's sample data.
    for key in ("system", "overlong", "prompt_template", "columns"):
        job["data"].pop(key, None)
    if columns:
        job["data"]["columns"] = columns
    job.get("grpo", {}).pop("max_completion_length", None)
    for name, reward in list(job.get("rewards", {}).items()):
        if "function" in reward:
            del job["rewards"][name]
    # Keep a classifier's evaluation settings. Its labels come from the data, so they suit any data.
    is_classifier = job.get("generation", {}).get("choices") is True
    if TASKS[job["task"]].reads_replies and not is_classifier:
        job["data"].pop("max_length", None)
        job.pop("evaluation", None)
        job.pop("generation", None)

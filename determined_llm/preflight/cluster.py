"""What would fail only on a cluster: the launch, paths that are not there, and the upload."""

from collections.abc import Iterator
from pathlib import Path

from determined_llm.config import secrets
from determined_llm.config.experiment import Experiment
from determined_llm.config.job import Job, named_inputs
from determined_llm.models.location import is_on_master
from determined_llm.preflight import leaks
from determined_llm.runtime.submitting import UPLOAD_LIMIT, uploaded_files
from determined_llm.storage.paths import is_url

_STORAGE_NEEDS = {
    "shared_fs": "host_path",
    "directory": "container_path",
    "s3": "bucket",
    "gcs": "bucket",
    "azure": "container",
}


def problems(experiment: Experiment, jobs: list[Job]) -> list[str]:
    uploaded = {path: path.stat().st_size for path in uploaded_files(Path())}
    found = [*_launch(experiment), *_upload(experiment, uploaded, jobs)]
    for job in jobs:
        found += _paths(experiment, job, set(uploaded))
    return found


def _launch(experiment: Experiment) -> Iterator[str]:
    entrypoint = str(experiment.config.get("entrypoint") or "")
    required = {"entrypoint": entrypoint} | {
        f"searcher.{key}": experiment.section("searcher").get(key) for key in ("name", "metric")
    }
    for key in (key for key, value in required.items() if not value):
        yield f"{key}: the master needs it, even for one trial. Copy it from a recipe."
    slots = experiment.section("resources").get("slots_per_trial", 1)
    launched = "determined.launch." in entrypoint
    if entrypoint and not launched and experiment.slots > 1:
        yield (
            f"entrypoint: {entrypoint!r} starts one process for {slots} slots. Begin it with "
            "`python3 -m determined.launch.torch_distributed`."
        )
    if launched and slots == 0:
        yield "entrypoint: its launcher starts no process for 0 slots. Leave the launcher out."
    storage = experiment.section("checkpoint_storage")
    if (needed := _STORAGE_NEEDS.get(str(storage.get("type")))) and not storage.get(needed):
        yield f"checkpoint_storage.{needed}: {storage['type']} storage needs it. Add it."
    variables = experiment.section("environment").get("environment_variables") or []
    lists = variables.values() if isinstance(variables, dict) else [variables]
    for name in filter(None, (secrets.secret_variable(v) for each in lists for v in each or [])):
        yield (
            f"environment.environment_variables: {name} looks like a secret, and Determined logs "
            "these. Keep it in a file on a mount, as with HF_TOKEN_PATH."
        )


def _upload(experiment: Experiment, uploaded: dict[Path, int], jobs: list[Job]) -> Iterator[str]:
    if (size := sum(uploaded.values())) > UPLOAD_LIMIT:
        largest = sorted(uploaded, key=lambda path: -uploaded[path])[:3]
        listing = ", ".join(f"{path} ({uploaded[path] / 2**20:.0f} MiB)" for path in largest)
        yield (
            f"The upload is {size / 2**20:.0f} MiB, and the limit is {UPLOAD_LIMIT / 2**20:.0f}. "
            f"The largest files are {listing}. Name them in .detignore, and mount large data."
        )
        return  # This folder may hold any number of files.
    yield from leaks.find(list(uploaded), jobs)
    has_package = Path("determined_llm/worker.py") in uploaded
    image = str(experiment.section("environment").get("image", "pytorch/"))
    if experiment.runs_worker and not has_package and image.startswith("pytorch/"):
        yield (
            f"{Path.cwd()} has no determined_llm/ to upload, and the image has none. Work in a "
            "folder from `detllm init`. For a run on this machine, add --local."
        )


def _paths(experiment: Experiment, job: Job, uploaded: set[Path]) -> Iterator[str]:
    for named in named_inputs(job):
        key, name = named.key, named.name
        if is_url(name) or is_on_master(name):
            continue
        path = Path(name).expanduser()
        if path.is_absolute() and not experiment.is_mounted(path):
            yield (
                f"{key}: {name} is on no mount, so a container will not see it. Add it to "
                "`bind_mounts`, or move it into this folder."
            )
        elif not path.is_absolute():
            needed = leaks.files_read(named)
            if missing := sorted(needed - uploaded):
                what = name if len(missing) == len(needed) else f"{missing[0]}, of {name},"
                yield (
                    f"{key}: {what} is not uploaded: it is outside this folder, in .detignore, or "
                    "behind a linked folder. Move it, mount it, or put a ! before its line in "
                    ".detignore."
                )
    output = job.output or ""
    is_name_alone = job.spec.makes == "file" and "/" not in output
    if output and not (is_url(output) or is_name_alone or experiment.is_mounted(Path(output))):
        yield f"hyperparameters.output: {output} is on no mount. Use one, or object storage."

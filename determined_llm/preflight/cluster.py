"""Finds mistakes that show only on a cluster: in the entrypoint, in paths and in the upload.

The upload is the current folder, minus what `.detignore` excludes, which `det experiment create`
sends to the cluster. A job's container sees only the upload and its mounts. A slot is one device
with its process.
"""

from collections.abc import Iterator
from pathlib import Path

from determined_llm.config.experiment import Experiment
from determined_llm.config.job import Job
from determined_llm.config.named_inputs import named_inputs
from determined_llm.models.names import is_on_master
from determined_llm.preflight import leaks
from determined_llm.preflight.slips import unmounted
from determined_llm.runtime.detignore import uploaded_files
from determined_llm.runtime.master import UPLOAD_LIMIT
from determined_llm.storage.paths import is_url
from determined_llm.utils.secrets import secret_variable

# The required key of each type of checkpoint storage.
_STORAGE_NEEDS = {
    "shared_fs": "host_path",
    "directory": "container_path",
    "s3": "bucket",
    "gcs": "bucket",
    "azure": "container",
}


def problems(experiment: Experiment, jobs: list[Job]) -> list[str]:
    """Return error messages for what would fail if the experiment were submitted from here.

    `jobs` are the experiment's validated jobs, of which a search has several.
    """
    upload_sizes = {path: path.stat().st_size for path in uploaded_files(Path())}
    found = [
        *_launch_problems(experiment),
        *_storage_problems(experiment),
        *_secret_variables(experiment),
        *_upload_problems(experiment, upload_sizes, jobs),
    ]
    for job in jobs:
        found += _unreachable_inputs(experiment, job, set(upload_sizes))
        found += _unreachable_output(experiment, job)
    return found


def _launch_problems(experiment: Experiment) -> Iterator[str]:
    entrypoint = str(experiment.config.get("entrypoint") or "")
    searcher = experiment.section("searcher")
    required = {
        "entrypoint": entrypoint,
        "searcher.name": searcher.get("name"),
        "searcher.metric": searcher.get("metric"),
    }
    for key, value in required.items():
        if not value:
            yield f"{key}: the master needs it, even for one trial. Copy it from a recipe."
    slots = experiment.section("resources").get("slots_per_trial", 1)
    has_launcher = "determined.launch." in entrypoint
    if entrypoint and not has_launcher and experiment.slots > 1:
        yield (
            f"entrypoint: {entrypoint!r} starts one process for {slots} slots. Begin it with "
            "`python3 -m determined.launch.torch_distributed`."
        )
    if has_launcher and slots == 0:
        yield "entrypoint: its launcher starts no process for 0 slots. Leave the launcher out."


def _storage_problems(experiment: Experiment) -> Iterator[str]:
    storage = experiment.section("checkpoint_storage")
    needed = _STORAGE_NEEDS.get(str(storage.get("type")))
    if needed and not storage.get(needed):
        yield f"checkpoint_storage.{needed}: {storage['type']} storage needs it. Add it."


def _secret_variables(experiment: Experiment) -> Iterator[str]:
    """Yield an error message for each environment variable that looks like a secret."""
    variables = experiment.section("environment").get("environment_variables") or []
    # Determined takes one list, or a list for each kind of device.
    lists = variables.values() if isinstance(variables, dict) else [variables]
    for assignments in lists:
        for assignment in assignments or []:
            name = secret_variable(assignment)
            if name:
                yield (
                    f"environment.environment_variables: {name} looks like a secret, and "
                    "Determined logs these. Keep it in a file on a mount, as with HF_TOKEN_PATH."
                )


def _upload_problems(
    experiment: Experiment, sizes: dict[Path, int], jobs: list[Job]
) -> Iterator[str]:
    """Yield error messages if the upload is too large, leaks files, or lacks this package."""
    total = sum(sizes.values())
    if total > UPLOAD_LIMIT:
        largest = sorted(sizes, key=lambda path: -sizes[path])[:3]
        listing = ", ".join(f"{path} ({sizes[path] / 2**20:.0f} MiB)" for path in largest)
        yield (
            f"The upload is {total / 2**20:.0f} MiB, and the limit is {UPLOAD_LIMIT / 2**20:.0f}. "
            f"The largest files are {listing}. Name them in .detignore, and mount large data."
        )
        # Skip the search for leaks, since an oversized folder may hold any number of files.
        return
    yield from leaks.find(list(sizes), jobs)
    has_package = Path("determined_llm/worker.py") in sizes
    # The stock images of PyTorch lack this package. Any other image is trusted to have it.
    image = str(experiment.section("environment").get("image", "pytorch/"))
    if experiment.runs_worker and not has_package and image.startswith("pytorch/"):
        yield (
            f"{Path.cwd()} has no determined_llm/ to upload, and the image has none. Work in a "
            "folder from `detllm init`. For a run on this machine, add --local."
        )


def _unreachable_inputs(experiment: Experiment, job: Job, uploaded: set[Path]) -> Iterator[str]:
    """Yield an error message for each input that the job's container would not see.

    An absolute path must be on a mount, and the files of a relative path must be uploaded.
    """
    for named in named_inputs(job):
        if is_url(named.name) or is_on_master(named.name):
            continue
        path = Path(named.name).expanduser()
        if path.is_absolute():
            if not experiment.is_mounted(path):
                yield unmounted(named)
            continue
        needed = leaks.files_read(named)
        missing = sorted(needed - uploaded)
        if missing:
            what = named.name if len(missing) == len(needed) else f"{missing[0]}, of {named.name},"
            yield (
                f"{named.key}: {what} is not uploaded: it is outside this folder, in .detignore, "
                "or behind a linked folder. Move it, mount it, or put a ! before its line in "
                ".detignore."
            )


def _unreachable_output(experiment: Experiment, job: Job) -> Iterator[str]:
    """Yield an error message if `output` would be lost when the container exits."""
    output = job.output
    if not output or is_url(output) or experiment.is_mounted(Path(output)):
        return
    # A bare file name is allowed, since that file is saved to checkpoint storage.
    is_bare_file_name = job.spec.makes == "file" and "/" not in output
    if not is_bare_file_name:
        yield f"hyperparameters.output: {output} is on no mount. Use one, or object storage."

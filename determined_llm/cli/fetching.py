"""`detllm fetch` and `detllm report` for an experiment that runs or ran on a cluster.

"The master" is Determined's server. A `Delivery` is the checkpoint that holds an experiment's
result, or that points to the `output` location where the result was written.
"""

import re
import shutil
import tempfile
from pathlib import Path

from determined_llm.models.location import carry_base
from determined_llm.models.names import ADAPTER_CONFIG
from determined_llm.records import report
from determined_llm.records.damage import refuse_damaged
from determined_llm.records.job_file import read_job_file, write_job_file
from determined_llm.records.places import refuse_taken_place
from determined_llm.records.run_folder import SCORES_PAGE, RunFolder
from determined_llm.records.stages import StageRecord
from determined_llm.runtime import detignore, master
from determined_llm.runtime.experiments import Delivery, RemoteExperiment
from determined_llm.runtime.uploads import METADATA_FILE
from determined_llm.storage import files
from determined_llm.storage.interface import StoredPath
from determined_llm.storage.paths import path_of
from determined_llm.utils.console import log
from determined_llm.utils.errors import UserError


def open_experiment(name: str) -> RemoteExperiment:
    """Return the experiment that `experiment:ID` names. Raise `UserError` for any other form."""
    found = re.fullmatch(r"experiment:(\d+)", name)
    if not found:
        raise UserError(f"Cannot fetch {name}. Write experiment:ID, as in experiment:12.")
    return RemoteExperiment(int(found[1]))


def fetch(experiment: RemoteExperiment, target: Path) -> None:
    """Download an experiment's result into `target`, which must be a new or empty folder.

    For a pipeline, `target` gets a subfolder for each stage that has a result, and `report.html`.
    `target` is also excluded from later uploads by `det`, through `.detignore`.
    """
    refuse_taken_place(target)
    with files.filling_folder(target) as folder:
        if experiment.makes == "stages":
            _fetch_stages(experiment, folder)
        else:
            _fetch_result(experiment.delivery(), folder)
        detignore.leave_out(target)


def _fetch_stages(pipeline: RemoteExperiment, folder: Path) -> None:
    for fields in _stages(pipeline):
        stage = StageRecord(**fields)
        if stage.result:
            delivery = RemoteExperiment(int(stage.run)).delivery()
            _fetch_result(delivery, folder / stage.name)
        else:
            log.warning("The stage %s has no result, as it is %s.", stage.name, stage.state)
    write_report(pipeline, folder / "report.html")


def _fetch_result(delivery: Delivery, folder: Path) -> None:
    """Copy one result into `folder`, and verify it.

    The files come from the checkpoint if that holds them, and otherwise from the job's `output`
    location. For a LoRA adapter whose base model is not on the Hub, the base is fetched too.
    """
    if delivery.output and not (delivery.output["copied"] and delivery.is_stored):
        _copy_output(str(delivery.output["where"]), folder)
        for place in _files_beside(delivery):
            if place.is_file():
                place.copy_to(folder / place.name)
    else:
        master.copy_checkpoint(delivery.uuid, folder)
        if delivery.output:
            (folder / METADATA_FILE).unlink(missing_ok=True)
    refuse_damaged(folder)
    if (folder / ADAPTER_CONFIG).is_file() and not read_job_file(folder).get("hub_base"):
        try:
            carry_base(master.download_checkpoint(delivery.uuid), folder)
        except UserError as error:
            log.warning("The adapter's base could not be fetched with it. %s", error)


def _files_beside(delivery: Delivery) -> list[StoredPath]:
    """Return the files that a job wrote beside its output file, such as its report."""
    folder, _, _ = str(delivery.output["where"]).rpartition("/")
    return [path_of(f"{folder}/{name}") for name in delivery.output.get("beside", ())]


def _copy_output(where: str, folder: Path) -> None:
    source = path_of(where)
    if source.is_file():
        source.copy_to(folder / source.name)
        return
    source.refuse_unfinished()
    held = source.files()
    if not held:
        raise UserError(
            f"The master holds no copy of {where}, and this machine does not see it. Copy it from "
            "a machine that does."
        )
    for name, path in held.items():
        path.copy_to(folder / name)


def _stages(pipeline: RemoteExperiment) -> list[dict]:
    """Return a dict of `StageRecord` fields for each stage, from the latest checkpoint."""
    latest = pipeline.result_checkpoint(pipeline.trials[0].id) if pipeline.trials else None
    if latest:
        return list(latest.metadata["stages"])
    raise UserError(f"Experiment {pipeline.number} has started no stage yet. See its log.")


def write_report(experiment: RemoteExperiment, page: Path) -> None:
    """Write the experiment's HTML report to the file `page`.

    No weights are downloaded, and the experiment may still be running. The report is built from the
    config and metrics on the master, except that a completed job's own page is downloaded.
    """
    config = experiment.config
    if experiment.makes == "stages":
        report.write_pipeline_report(page, config.get("name"), _stages(experiment))
        return
    if experiment.is_search:
        report.write_search_report(page, config, experiment.results())
        return
    with tempfile.TemporaryDirectory() as scratch, files.building_file(page) as written:
        if experiment.makes == "scores" and experiment.state == "COMPLETED":
            _fetch_result(experiment.delivery(), Path(scratch))
            shutil.copyfile(Path(scratch, SCORES_PAGE), written)
            return
        if experiment.makes == "file" and experiment.state == "COMPLETED":
            delivery = experiment.delivery()
            pages = [place for place in _files_beside(delivery) if place.name.endswith(".html")]
            if pages:
                _fetch_result(delivery, Path(scratch))
                shutil.copyfile(Path(scratch, pages[0].name), written)
                return
        # A report is made from a run folder, so the master's metrics are put into one.
        folder = RunFolder(Path(scratch, f"experiment {experiment.number}"))
        write_job_file(folder.root, config, config.get("hyperparameters") or {})
        for trial in experiment.trials:
            for group in ("training", "inference", "validation"):
                for step, metrics in experiment.metrics(trial.id, group):
                    folder.append_metrics(group, step, metrics)
        shutil.copyfile(report.write_report(folder), written)

"""`detllm fetch` and `detllm report`, for an experiment on a master."""

import re
import shutil
import tempfile
from pathlib import Path

from determined_llm.models.location import ADAPTER_CONFIG, carry_base
from determined_llm.records import report
from determined_llm.records.job_file import read_job_file, write_job_file
from determined_llm.records.listing import refuse_damaged
from determined_llm.records.places import refuse_taken_place
from determined_llm.records.run_folder import SCORES_PAGE, RunFolder
from determined_llm.records.stages import StageRecord
from determined_llm.runtime import detignore, master
from determined_llm.runtime.experiments import Delivery, RemoteExperiment
from determined_llm.runtime.uploads import METADATA_FILE
from determined_llm.storage import files, paths
from determined_llm.utils.console import log
from determined_llm.utils.errors import UserError


def open_experiment(name: str) -> RemoteExperiment:
    if not (found := re.fullmatch(r"experiment:(\d+)", name)):
        raise UserError(f"Cannot fetch {name}. Write experiment:ID, as in experiment:12.")
    return RemoteExperiment(int(found[1]))


def fetch(experiment: RemoteExperiment, target: Path) -> None:
    refuse_taken_place(target)
    with files.filling_folder(target) as folder:
        if experiment.makes == "stages":
            _fetch_stages(experiment, folder)
        else:
            _fetch_result(experiment.delivery(), folder)
        detignore.leave_out(target)


def _fetch_stages(pipeline: RemoteExperiment, folder: Path) -> None:
    for stage in (StageRecord(**each) for each in _stages(pipeline)):
        if stage.result:
            _fetch_result(RemoteExperiment(int(stage.run)).delivery(), folder / stage.name)
        else:
            log.warning("The stage %s has no result, as it is %s.", stage.name, stage.state)
    write_report(pipeline, folder / "report.html")


def _fetch_result(found: Delivery, folder: Path) -> None:
    if found.output and not (found.output["copied"] and found.is_stored):
        _copy_output(str(found.output["where"]), folder)
    else:
        master.copy_checkpoint(found.uuid, folder)
        if found.output:
            (folder / METADATA_FILE).unlink(missing_ok=True)
    refuse_damaged(folder)
    if (folder / ADAPTER_CONFIG).is_file() and not read_job_file(folder).get("hub_base"):
        try:
            carry_base(master.download_checkpoint(found.uuid), folder)
        except UserError as error:
            log.warning("The adapter's base could not be fetched with it. %s", error)


def _copy_output(where: str, folder: Path) -> None:
    source = paths.path_of(where)
    if source.is_file():
        return paths.link_or_copy(source, folder / source.name)
    paths.refuse_unfinished(source)
    if not (names := paths.names_in(source)):
        raise UserError(
            f"The master holds no copy of {where}, and this machine does not see it. Copy it from "
            "a machine that does."
        )
    for name in names:
        paths.link_or_copy(source / name, folder / name)


def _stages(pipeline: RemoteExperiment) -> list[dict]:
    if latest := pipeline.trials and pipeline.latest(pipeline.trials[0].id):
        return list(latest.metadata["stages"])
    raise UserError(f"Experiment {pipeline.number} has started no stage yet. See its log.")


def write_report(experiment: RemoteExperiment, page: Path) -> None:
    """From what the master knows, so no weights are downloaded, and the job may still run."""
    config = experiment.config
    if experiment.makes == "stages":
        return report.write_pipeline_report(page, config.get("name"), _stages(experiment))
    if experiment.is_search:
        return report.write_search_report(page, config, experiment.results())
    with tempfile.TemporaryDirectory() as scratch, files.building_file(page) as written:
        if experiment.makes == "scores" and experiment.state == "COMPLETED":
            _fetch_result(experiment.delivery(), Path(scratch))
            shutil.copyfile(Path(scratch, SCORES_PAGE), written)
            return
        folder = RunFolder(Path(scratch, f"experiment {experiment.number}"))
        write_job_file(folder.root, config, config.get("hyperparameters") or {})
        for trial in experiment.trials:
            for group in ("training", "inference", "validation"):
                for step, metrics in experiment.metrics(trial.id, group):
                    folder.append_metrics(group, step, metrics)
        shutil.copyfile(report.write_report(folder), written)

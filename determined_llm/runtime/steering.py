"""Finds, pauses and continues the experiments that a pipeline has created."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any

from determined.common import api
from determined.common.api import bindings

from determined_llm.runtime.experiments import RemoteExperiment
from determined_llm.utils import outages

ACTIVE = ("ACTIVE", "QUEUED", "PULLING", "STARTING", "RUNNING")
BROKEN_OFF = ("ERROR", "CANCELED")


def add_label(experiment: RemoteExperiment, label: str) -> None:
    bindings.put_PutExperimentLabel(experiment.session, experimentId=experiment.number, label=label)


def labelled(like: RemoteExperiment, label: str) -> list[bindings.v1Experiment]:
    """Those of the same user, oldest first."""
    listed = bindings.get_GetExperiments(
        like.session, labels=[label], users=[like.details.username], limit=-1
    )
    kept = (each for each in listed.experiments if not each.state.name.startswith("DELET"))
    return sorted(kept, key=lambda each: each.id)


@contextlib.contextmanager
def _unless_refused() -> Iterator[None]:
    """The experiment's state may have changed since it was read. The next look shows that."""
    try:
        yield
    except api.errors.BadRequestException as error:
        if outages.find_outage(error):
            raise


def activate(session: api.Session, number: int) -> None:
    with _unless_refused():
        bindings.post_ActivateExperiment(session, id=number)


def pause(session: api.Session, number: int) -> None:
    with _unless_refused():
        bindings.post_PauseExperiment(session, id=number)


def cancel(session: api.Session, number: int) -> None:
    with _unless_refused():
        bindings.post_CancelExperiment(session, id=number)


def continue_(experiment: RemoteExperiment, changes: dict[str, Any]) -> bool:
    """False if the master will not: it continues no ASHA search, and changes no search."""
    request = bindings.v1ContinueExperimentRequest(
        id=experiment.number, overrideConfig=json.dumps(changes, ensure_ascii=False)
    )
    with _unless_refused():
        bindings.post_ContinueExperiment(experiment.session, body=request)
        return True
    return False

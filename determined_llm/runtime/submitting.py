"""What `det experiment create` would send, and what a master would say to it."""

import contextlib
import io
import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from determined.common import api, constants
from determined.common.api import bindings

from determined_llm.config.trees import to_yaml
from determined_llm.runtime import upstream
from determined_llm.runtime.master import connect
from determined_llm.utils import outages

UPLOAD_LIMIT = constants.MAX_CONTEXT_SIZE


def uploaded_files(root: Path) -> Iterator[Path]:
    """Relative to `root`. Determined's own walk would read each file into memory."""
    ignored = upstream.ignore_rules(root).match_file
    for parent, folders, names in os.walk(root):
        here = Path(parent).relative_to(root)
        folders[:] = [n for n in folders if not (ignored(str(here / n)) or ignored(f"{here / n}/"))]
        for path in (here / name for name in sorted(names) if name != ".detignore"):
            if not ignored(str(path)) and (root / path).is_file():
                yield path


def masters_objection(config: dict[str, object]) -> str | None:
    request = bindings.v1CreateExperimentRequest(config=to_yaml(config), validateOnly=True)
    try:
        bindings.post_CreateExperiment(upstream.client_session(connect()), body=request)
    except api.errors.BadRequestException as error:
        if outages.find_outage(error):
            raise outages.explain(error, "The master did not check the file.") from None
        return " ".join(str(error).split())
    return None


def submit(config: dict[str, object], folder: Path, project: int | None = None) -> int:
    """Create an experiment that runs from the folder's files, and return its id."""
    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(io.StringIO()):
        file = Path(scratch, "config.json")  # In the SDK's YAML, a master reads "no" as false.
        file.write_text(json.dumps(config, default=str, ensure_ascii=False), encoding="utf-8")
        try:
            return int(connect().create_experiment(file, folder, project_id=project).id)
        except api.errors.BadRequestException as error:
            problem = f"The master did not take the experiment: {' '.join(str(error).split())}"
            raise outages.explain(error, problem) from None

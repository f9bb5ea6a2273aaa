"""A pytest plugin that stores each test's outcome at once, in the file that `--results` names.

pytest itself shows failures only at the end, which a run that is out of time never reaches.
"""

from pathlib import Path

import pytest

from benchmarks.results import record

_LAST_CHARACTERS = 8000


class _Recorder:
    def __init__(self, file: Path) -> None:
        self._file = file

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" or not report.passed:
            result = {
                "test": report.nodeid,
                "outcome": report.outcome,
                "seconds": round(report.duration, 1),
                "printed": report.capstdout[-_LAST_CHARACTERS:],
                "reason": report.longreprtext[-_LAST_CHARACTERS:],
            }
            record(self._file, result)


def pytest_addoption(parser: pytest.Parser) -> None:
    """Add `--results`."""
    parser.addoption("--results", type=Path, help="Add each test's outcome to this file.")


def pytest_configure(config: pytest.Config) -> None:
    """Record in the main process alone, to which the workers of xdist send their reports."""
    if config.option.results and not hasattr(config, "workerinput"):
        config.pluginmanager.register(_Recorder(config.option.results))

"""Sends metrics and progress to a master, off the training thread.

Determined's own sender cannot be waited for. We must wait before each checkpoint: a kill just after
it would otherwise lose the metrics of steps that are never run again.
"""

import collections
import concurrent.futures
import time
from collections.abc import Callable

from determined import core
from determined.common.api import bindings

from determined_llm.records.run_folder import Metrics
from determined_llm.runtime import upstream

_SECONDS_BETWEEN_PROGRESS = 1.0


class _DirectSender:
    def __init__(self, context: core.Context) -> None:
        self._context = context

    def report(self, group: str, steps_completed: int, metrics: Metrics, **_: object) -> None:
        info = self._context.info
        assert info is not None
        report = bindings.v1TrialMetrics(
            metrics=bindings.v1Metrics(avgMetrics=metrics),
            trialId=info.trial.trial_id,
            trialRunId=upstream.run_id(info),
            stepsCompleted=steps_completed,
        )
        bindings.post_ReportTrialMetrics(
            upstream.session(self._context),
            body=bindings.v1ReportTrialMetricsRequest(metrics=report, group=group),
            metrics_trialId=info.trial.trial_id,
        )


class Reporter:
    def __init__(self, context: core.Context) -> None:
        upstream.replace_metrics_sender(context, _DirectSender(context))
        self._train = context.train
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "reporter")
        self._pending: collections.deque[concurrent.futures.Future[None]] = collections.deque()
        self._progress_due = 0.0

    def metrics(self, group: str, step: int, metrics: Metrics) -> None:
        while self._pending and self._pending[0].done():
            self._pending.popleft().result()  # Raises what the master refused.
        self._pending.append(self._thread.submit(self._train.report_metrics, group, step, metrics))

    def progress(self, share: float) -> None:
        if share == 1 or time.monotonic() >= self._progress_due:
            self._progress_due = time.monotonic() + _SECONDS_BETWEEN_PROGRESS
            self._pending.append(self._thread.submit(self._train.report_progress, share))

    def after_metrics(self, call: Callable[..., None], *arguments: object) -> None:
        """From any thread. Call it once all metrics so far are sent, and wait for that."""
        self._thread.submit(call, *arguments).result()

    def flush(self) -> None:
        while self._pending:
            self._pending.popleft().result()

    def abandon(self) -> None:
        """Drop what waits, or the exit would wait while each report is retried."""
        self._thread.shutdown(wait=False, cancel_futures=True)

    def close(self) -> None:
        try:
            self.flush()
        finally:
            self._thread.shutdown(cancel_futures=True)

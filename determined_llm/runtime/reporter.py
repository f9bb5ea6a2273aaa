"""Sends metrics and progress to a master, off the training thread.

The "master" is Determined's central server. Determined's own background sender is replaced, because
it cannot be flushed. Metrics must arrive before each checkpoint is registered: a kill just after
the checkpoint would otherwise lose the metrics of steps that are never run again.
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
    """Stands in for Determined's queue of metrics, and returns only once the master has them."""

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
    """Sends reports in order, on one thread. An error of sending is raised by a later call.

    Only rank 0 reports. Making the object replaces the sender of metrics in `context`.
    """

    def __init__(self, context: core.Context) -> None:
        upstream.replace_metrics_sender(context, _DirectSender(context))
        self._train = context.train
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "reporter")
        self._pending: collections.deque[concurrent.futures.Future[None]] = collections.deque()
        self._progress_due = 0.0

    def metrics(self, group: str, step: int, metrics: Metrics) -> None:
        """Queue a step's metrics, and raise the error of any earlier report that has failed."""
        while self._pending and self._pending[0].done():
            self._pending.popleft().result()  # Raises what the master refused.
        self._pending.append(self._thread.submit(self._train.report_metrics, group, step, metrics))

    def progress(self, share: float) -> None:
        """Queue the fraction of the work that is done, from 0 to 1.

        A value below 1 is dropped if another value was queued within the last second.
        """
        if share == 1 or time.monotonic() >= self._progress_due:
            self._progress_due = time.monotonic() + _SECONDS_BETWEEN_PROGRESS
            self._pending.append(self._thread.submit(self._train.report_progress, share))

    def after_metrics(self, call: Callable[..., None], *arguments: object) -> None:
        """Run `call(*arguments)` once all that is queued has been sent, and wait for it.

        Any thread may call this method.
        """
        self._thread.submit(call, *arguments).result()

    def flush(self) -> None:
        """Wait until every queued report is sent, and raise the first error among them."""
        while self._pending:
            self._pending.popleft().result()

    def abandon(self) -> None:
        """Drop the queued reports. Otherwise the exit would wait while each is retried."""
        self._thread.shutdown(wait=False, cancel_futures=True)

    def close(self) -> None:
        """Send the queued reports, and end the thread."""
        try:
            self.flush()
        finally:
            self._thread.shutdown(cancel_futures=True)

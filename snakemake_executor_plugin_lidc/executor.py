"""The executor as Snakemake's scheduler sees it. Its methods are called on Snakemake's main thread."""

import os
import signal
import sys
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any

from snakemake_interface_common.exceptions import WorkflowError
from snakemake_interface_executor_plugins.executors.base import AbstractExecutor, SubmittedJobInfo
from snakemake_interface_executor_plugins.settings import SharedFSUsage

if TYPE_CHECKING:
    from snakemake_executor_plugin_lidc.driver import Driver
    from snakemake_executor_plugin_lidc.planning import Planner


def _exit_once(number: int, frame: object) -> None:
    """The terminal and the shell may each send the signal, and the second must not interrupt the cancelling."""
    signal.signal(number, signal.SIG_IGN)
    sys.exit(128 + number)


class Executor(AbstractExecutor):
    def __init__(self, workflow: Any, logger: Any) -> None:
        from snakemake_executor_plugin_lidc.deployment import prepare_local_rules

        super().__init__(workflow, logger)
        if workflow.remote_execution_settings.immediate_submit:
            raise WorkflowError("lidc brings each step's files back here, so leave out --immediate-submit")
        # A step's files are here before it starts and when it has ended. Told so, Snakemake treats them as in a local
        # run: it checks, touches, protects and stores them.
        workflow.storage_settings.shared_fs_usage = frozenset(
            SharedFSUsage.all() - {SharedFSUsage.SOFTWARE_DEPLOYMENT}
        )
        prepare_local_rules(workflow)
        # Closing the terminal ends a local run's steps. Snakemake would die at once, and leave our jobs running.
        if signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:
            with suppress(ValueError):  # Only the main thread may set a handler.
                signal.signal(signal.SIGHUP, _exit_once)

    @cached_property
    def _planner(self) -> "Planner":
        from snakemake_executor_plugin_lidc.planning import Planner

        return Planner(self.workflow)

    @cached_property
    def _driver(self) -> "Driver":
        from snakemake_executor_plugin_lidc.driver import Driver

        return Driver(getattr(self.workflow.executor_settings, "dir", None), self.logger)

    def run_job(self, job: Any) -> None:
        from snakemake.exceptions import RuleException

        info, scheduler = SubmittedJobInfo(job), self.workflow.scheduler
        # Snakemake adds _cores and _nodes to those that the user gave.
        if all(name.startswith("_") for name in self.workflow.resource_settings.resources):
            # With --jobs as the only limit there is nothing to pack, yet Snakemake would start an ILP solver each
            # time that a step ends. That costs more than a short step does.
            scheduler._job_selector = scheduler.job_selector_greedy

        def report(problem: str | None) -> None:
            if problem is None:
                self.report_job_success(info)
            else:
                self.logger.error(problem)
                self.report_job_error(info)

        try:
            stages = self._planner.plan(job)
        except (WorkflowError, RuleException, OSError) as error:
            report(f"{job.name} cannot run through lidc: {error}")
            return
        job.register()
        self.report_job_submission(info)
        self._driver.start(stages, report)

    def handle_job_success(self, job: Any) -> None:
        members = job.jobs if job.is_group() else [job]
        self._driver.ledger.confirm(os.fspath(path) for member in members for path in member.products())

    def handle_job_error(self, job: Any) -> None:
        pass

    def cancel(self) -> None:
        self.shutdown()

    def shutdown(self) -> None:
        """Jobs that have not ended are cancelled."""
        if driver := vars(self).get("_driver"):
            driver.close()

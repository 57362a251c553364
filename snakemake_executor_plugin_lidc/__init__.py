"""`snakemake --executor lidc`: runs each step of a workflow as a job of the app `command`.

Snakemake imports every plugin whenever it starts, so the rest of this package is imported only when it is used.
"""

from dataclasses import dataclass, field
from typing import Optional

from snakemake_interface_executor_plugins.settings import CommonSettings, ExecutorSettingsBase

from snakemake_executor_plugin_lidc.executor import Executor

__all__ = ["Executor", "ExecutorSettings", "common_settings"]

common_settings = CommonSettings(
    non_local_exec=True,
    implies_no_shared_fs=True,
    job_deploy_sources=False,
    can_transfer_local_files=True,
    auto_deploy_default_storage_provider=False,
)


@dataclass
class ExecutorSettings(ExecutorSettingsBase):
    """Each is an option `--lidc-NAME`. Snakemake's parser does not understand `str | None`."""

    dir: Optional[str] = field(  # noqa: UP045
        default=None, metadata={"help": "Your lidc folder; by default LIDC_DIR, or else the usual place."}
    )
    require: Optional[str] = field(  # noqa: UP045
        default=None, metadata={"help": "Run every step only on clusters for which this expression is true."}
    )

    def __post_init__(self) -> None:
        # This is the only code of a plugin that runs before Snakemake decides which steps are out of date.
        from snakemake_executor_plugin_lidc.deployment import rerun_when_an_environment_changes

        rerun_when_an_environment_changes()

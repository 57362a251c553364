"""Reads a rule's `conda:` and `container:`. As in a local run, they count only with `--sdm conda` or `apptainer`."""

import hashlib
import os
import shutil
from functools import cache
from typing import Any

from snakemake.persistence import PersistenceBase
from snakemake_interface_common.exceptions import WorkflowError

_PINS, _POST_DEPLOY = ".linux-64.pin.txt", ".post-deploy.sh"


def uses(workflow: Any, method: str) -> bool:
    return any(one.name == method for one in workflow.deployment_settings.deployment_method)


def conda_file(job: Any) -> str | None:
    """The local path of the job's environment file, or of the pin file that stands beside it."""
    spec = job.conda_env_spec if uses(job.dag.workflow, "CONDA") else None
    if not spec:
        return None
    if not spec.is_file:
        raise WorkflowError(
            "its `conda:` names an environment on this machine. Write that to a file with "
            "`conda env export --from-history > env.yaml`, and name the file"
        )
    if _beside(job, _POST_DEPLOY):
        raise WorkflowError(
            f"its environment is read-only at the cluster, so {_POST_DEPLOY} cannot run; add `localrule: True`"
        )
    return _beside(job, _PINS) or _local_path(job, spec.file)


def is_pinned(conda_path: str) -> bool:
    return conda_path.endswith(_PINS)


def image(job: Any) -> str | None:
    if job.env_modules and uses(job.dag.workflow, "ENV_MODULES"):
        raise WorkflowError("modules differ between clusters; give it `conda:`, and run with --sdm conda")
    url = job.container_img_url if uses(job.dag.workflow, "APPTAINER") else None
    if url and not url.startswith("docker://"):
        raise WorkflowError(f"a cluster cannot pull {url}; name an image as docker://NAME")
    return url.removeprefix("docker://") if url else None


def prepare_local_rules(workflow: Any) -> None:
    """With no shared disk, Snakemake makes no environments here, yet looks for conda even to run `rule all`."""
    if not uses(workflow, "CONDA"):
        return
    if workflow.dag.conda_envs or shutil.which("conda"):
        workflow.dag.create_conda_envs()
    else:
        workflow.deployment_settings.conda_base_path = os.devnull


@cache
def rerun_when_an_environment_changes() -> None:
    """Snakemake leaves the environments that it does not install itself out of a step's record, and has no hook."""
    stock_hash = PersistenceBase._software_stack_hash

    def software_stack_hash(persistence: Any, job: Any) -> str:
        stock: str = stock_hash(persistence, job)
        spec = job.conda_env_spec if uses(job.dag.workflow, "CONDA") else None
        if not (spec and spec.is_file) or job.conda_env:
            return stock
        with open(_beside(job, _PINS) or _local_path(job, spec.file), "rb") as file:
            return hashlib.sha256(stock.encode() + file.read()).hexdigest()

    PersistenceBase._software_stack_hash = software_stack_hash


def _beside(job: Any, suffix: str) -> str | None:
    source = job.conda_env_spec.file.replace_suffix([".yaml", ".yml"], suffix)
    return _local_path(job, source) if source and job.dag.workflow.sourcecache.exists(source) else None


def _local_path(job: Any, source: Any) -> str:
    """A local file is read where it is, since it may name a file beside it."""
    path: str = source.get_path_or_uri(secret_free=True)
    return os.path.abspath(
        path if os.path.exists(path) else str(job.dag.workflow.sourcecache.get_path(source))
    )

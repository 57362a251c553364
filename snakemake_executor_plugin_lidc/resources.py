"""Maps a job's threads and resources to the options of a lidc job."""

import inspect
import math
import os
from typing import Any

from snakemake.common.tbdstring import TBDString
from snakemake_interface_common.exceptions import WorkflowError

# A local run has no limit, so a step that names no memory is tried again with more, up to this.
MAX_UNNAMED_MEMORY = "16GiB"
_MAX_NAME_CHARS = 200


def options_of(job: Any, members: list[Any], name: str) -> dict[str, Any]:
    """`job` is a group or a single job, and has the resources of all its `members`."""
    workflow = job.dag.workflow
    options: dict[str, Any] = {"cpu": max(1, job.threads), "name": _one_line(name)}
    options["labels"] = {"snakemake": _one_line(os.path.basename(os.getcwd())), "rule": _one_line(job.name)}
    if memory := _number(job, "mem_mb"):
        options["mem"] = f"{memory}MB"
    if not any(_is_named(member, "mem") for member in members):
        options["max_mem"] = MAX_UNNAMED_MEMORY
    # Snakemake's own default is 50 GB for a step with no input, and too little for one that unpacks its input.
    if (disk := _number(job, "disk_mb")) and any(_is_named(member, "disk") for member in members):
        options["disk"] = f"{disk}MB"
    if minutes := _number(job, "runtime"):
        options["time"] = f"{minutes}m"
    if gpus := _number(job, "gpu") or _number(job, "gpus") or _number(job, "nvidia_gpu"):
        options["gpu"] = gpus
    everywhere = getattr(workflow.executor_settings, "require", None)
    own = (member.resources.get("lidc_require") for member in members)
    required = sorted({str(one) for one in (everywhere, *own) if one})
    if required:
        options["require"] = " && ".join(f"({one})" for one in required) if required[1:] else required[0]
    return options | {"env": {variable: os.environ[variable] for variable in declared_variables(workflow)}}


def declared_variables(workflow: Any) -> list[str]:
    return [*workflow.remote_execution_settings.envvars, *workflow.envvars]


def name_of(job: Any) -> str:
    """Such as `align sample=liver lane=2`."""
    return " ".join([job.rule.name, *(f"{key}={value}" for key, value in job.wildcards.items())])


def patterns_of(job: Any, resource: str) -> list[str]:
    return [os.path.normpath(one.strip()) for one in str(job.resources.get(resource, "")).split(",") if one]


def _is_named(job: Any, kind: str) -> bool:
    """Any use of --default-resources brings Snakemake's own formulas. Only those have lost their text."""
    resource = job.rule.resources.get(f"{kind}_mb")
    default = job.dag.workflow.resource_settings._parsed_default_resources.get(f"{kind}_mb")
    if resource is None or default is None or default.raw is not None or resource._evaluator is None:
        return resource is not None
    return inspect.unwrap(resource._evaluator) is not inspect.unwrap(default._evaluator)


def _number(job: Any, resource: str) -> int:
    value = job.resources.get(resource)
    if value is None or isinstance(value, TBDString):
        return 0
    try:
        return math.ceil(float(value))
    except ValueError:
        raise WorkflowError(f"its resource {resource} is {value!r}, and must be a number") from None


def _one_line(text: str) -> str:
    return "".join(char if char.isprintable() else "?" for char in text)[:_MAX_NAME_CHARS]

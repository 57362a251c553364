"""Run named computations on any partner's cluster. The public API is what `__all__` lists."""

from importlib import import_module
from typing import TYPE_CHECKING

from lidc_agent.errors import LidcError

if TYPE_CHECKING:
    from lidc_agent.client.asynchronous import AsyncClient
    from lidc_agent.client.blocking import Client
    from lidc_agent.client.cluster_sets import Found
    from lidc_agent.client.dataset import Dataset
    from lidc_agent.client.jobs.job import Job, Why
    from lidc_agent.frameworks.events import Offer, Update
    from lidc_agent.frameworks.framework import Framework
    from lidc_agent.frameworks.pool import Pool

__all__ = [
    "AsyncClient",
    "Client",
    "Dataset",
    "Found",
    "Framework",
    "Job",
    "LidcError",
    "Offer",
    "Pool",
    "Update",
    "Why",
]

# Imported on first use, so that `lidc --help` and a job's supervisor start quickly.
_HOMES = {
    "AsyncClient": "client.asynchronous",
    "Client": "client.blocking",
    "Dataset": "client.dataset",
    "Found": "client.cluster_sets",
    "Job": "client.jobs.job",
    "Why": "client.jobs.job",
    "Framework": "frameworks.framework",
    "Offer": "frameworks.events",
    "Update": "frameworks.events",
    "Pool": "frameworks.pool",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'lidc_agent' has no attribute {name!r}")
    return getattr(import_module(f"lidc_agent.{_HOMES[name]}"), name)

"""Run named computations on any partner's cluster. The public API is what `__all__` lists."""

from importlib import import_module
from typing import TYPE_CHECKING

from lidc_agent.errors import LidcError

if TYPE_CHECKING:
    from lidc_agent.client.asynchronous import AsyncClient
    from lidc_agent.client.blocking import Client
    from lidc_agent.client.job import Job

__all__ = ["AsyncClient", "Client", "Job", "LidcError"]

# Imported on first use, so that `lidc --help` and a job's supervisor start quickly.
_HOMES = {"AsyncClient": "asynchronous", "Client": "blocking", "Job": "job"}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'lidc_agent' has no attribute {name!r}")
    return getattr(import_module(f"lidc_agent.client.{_HOMES[name]}"), name)

"""Builds the backend that the settings name."""

from msgspec.structs import replace

from lidc_agent.backends.interface import Backend
from lidc_agent.backends.local.backend import LocalBackend, machine_size
from lidc_agent.folder.layout import Folder


def make_backend(folder: Folder) -> Backend:
    return LocalBackend(replace(machine_size(folder.work), **folder.settings.resources.amounts))

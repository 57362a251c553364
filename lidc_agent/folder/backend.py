"""Builds the backend that the settings name. Only that one is imported: Kubernetes' client is large."""

from pathlib import Path

from msgspec.structs import replace

from lidc_agent.backends.interface import Backend, Finding
from lidc_agent.backends.isolation import detect
from lidc_agent.backends.machine import free_disk_mib
from lidc_agent.backends.visibility import Visibility
from lidc_agent.backends.wrapping import Wrapping
from lidc_agent.folder.layout import Folder
from lidc_agent.protocol.request import home_tag
from lidc_agent.protocol.resources import UNLIMITED, Resources


def make_backend(folder: Folder) -> Backend:
    settings = folder.settings
    most = most_offered(folder)
    if settings.backend == "kubernetes":
        from lidc_agent.backends.kubernetes.backend import KubernetesBackend

        agent = home_tag(folder.keystore.identity("agent").principal)
        return KubernetesBackend(settings.kubernetes, most, agent, _volume(folder))
    keystore = folder.keystore
    isolation = detect(
        settings.isolation, keystore.identity("user").principal if keystore.has("user") else None
    )
    visibility = Visibility((folder.root, keystore.folder, folder.state, folder.lake, folder.work))
    if settings.backend == "slurm":
        from lidc_agent.backends.slurm.backend import SlurmBackend

        slurm = settings.slurm
        return SlurmBackend(slurm, most, Wrapping(slurm.setup, isolation, visibility, slurm.apptainer))
    from lidc_agent.backends.local.backend import LocalBackend

    return LocalBackend(most, Wrapping(isolation=isolation, visibility=visibility))


def most_offered(folder: Folder) -> Resources:
    """What all jobs may use together."""
    if folder.settings.backend == "local":
        from lidc_agent.backends.local.backend import machine_size

        whole = machine_size(folder.work)
    else:
        whole = replace(UNLIMITED, disk_mib=free_disk_mib(folder.work))
    return replace(whole, **folder.settings.resources.amounts)


def isolation_in_force(folder: Folder, backend: Backend) -> Finding:
    """A running agent keeps the isolation that it started with, whatever the settings or this shell would give."""
    here, running = backend.isolation(), folder.last_isolation
    if running in (None, here.text) or not folder.agent_is_running():
        return here
    return Finding(
        "isolation", "warning", f"in the running agent, {running}. If it is restarted from here, {here.text}"
    )


def _volume(folder: Folder) -> Path:
    mounted_at = folder.settings.kubernetes.mounted_at
    volume = folder.root / Path(mounted_at).expanduser() if mounted_at else folder.work
    if not folder.work.is_relative_to(volume):
        cause = (
            f"pods get their files from the claim, so set `work` under [folders] to a place inside {volume}"
        )
        raise folder.settings_file.error(cause, "kubernetes", "mounted_at")
    return volume

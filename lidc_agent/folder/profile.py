"""Builds the profile that an agent announces, from its settings and its backend."""

import socket
from datetime import datetime
from functools import cache
from importlib import metadata
from zoneinfo import ZoneInfo, available_timezones

from msgspec.structs import replace

from lidc_agent.backends.interface import Backend
from lidc_agent.errors import suggestion
from lidc_agent.folder.layout import Folder
from lidc_agent.folder.settings import Settings
from lidc_agent.host.clock import Host
from lidc_agent.matching.policyfile import read_attribute
from lidc_agent.matching.showing import overlaid
from lidc_agent.net.address import WILDCARDS, join_address, split_address
from lidc_agent.protocol import conda
from lidc_agent.protocol.gossip import MAX_ADDRESSES, Attributes, Profile
from lidc_agent.protocol.links import ndn_address
from lidc_agent.protocol.versions import FEATURES, IMAGES, MULTI_NODE, PROTOCOL_VERSION, STEPS


def addresses_of(folder: Folder) -> tuple[str, ...]:
    """Return the agent's addresses, in the order in which peers should try them."""
    direct = _direct_addresses(folder.settings)
    if folder.settings.ndn.nfd is None:
        return direct
    return *direct[: MAX_ADDRESSES - 1], ndn_address(folder.keystore.identity("agent").principal)


def _direct_addresses(settings: Settings) -> tuple[str, ...]:
    """No outside service is asked: an agent behind NAT needs `addresses` in its settings."""
    if settings.addresses is not None or settings.listen is None:
        return settings.addresses or ()
    host, port = split_address(settings.listen)
    if host not in WILDCARDS:
        return (settings.listen,)
    import psutil

    families = (socket.AF_INET, socket.AF_INET6) if host == "::" else (socket.AF_INET,)
    states = psutil.net_if_stats()
    own = [
        found.address
        for interface, assigned in psutil.net_if_addrs().items()
        for found in assigned
        if interface in states and states[interface].isup and found.family in families
        if not found.address.startswith(("127.", "169.254.", "::1", "fe80:"))
    ]
    return tuple(join_address(address, port) for address in own[:4] or ["127.0.0.1"])


def base_profile(folder: Folder) -> Profile:
    """Return the profile without its apps, which change while the agent runs."""
    settings, file = folder.settings, folder.settings_file
    attributes: Attributes = {}
    for name, value in settings.attributes.items():
        with file.at("attributes", name):
            attributes |= read_attribute(name, value)
    zone_of(folder)
    return Profile(
        addresses_of(folder),
        (),
        attributes,
        settings.resources.max_runtime_s,
        protocol=PROTOCOL_VERSION,
        version=_software_version(),
        features=FEATURES,
        default_runtime_s=settings.resources.default_runtime_s,
    )


@cache
def _software_version() -> str:
    """Cached, because after `pip install` the disk has a newer version than the one that is running."""
    try:
        return metadata.version("lidc-agent")
    except metadata.PackageNotFoundError:  # It runs from a source tree.
        return ""


def zone_of(folder: Folder) -> ZoneInfo | None:
    if (typed := folder.settings.timezone) is None:
        return None
    zones = {name.lower(): name for name in available_timezones()}
    if (name := zones.get(typed.strip().lower().replace(" ", "_"))) is None:
        hint = suggestion(typed, zones.values()) or ' Write it like "Europe/Berlin".'
        raise folder.settings_file.error(f"there is no such time zone.{hint}", "timezone")
    return ZoneInfo(name)


def completed(base: Profile, backend: Backend, zone: ZoneInfo | None, host: Host) -> Profile:
    """Add the parts of the profile that depend on the backend and on the time of year."""
    supply = backend.supply()
    abilities = {MULTI_NODE: supply.spans_nodes, IMAGES: supply.runs_images, STEPS: supply.runs_images}
    if platform := conda.platform_of_cluster(backend.attributes()):
        abilities[conda.feature_of(platform)] = True
    offset = datetime.fromtimestamp(host.now(), zone).utcoffset() if zone else None
    return replace(
        base,
        features=(*base.features, *(feature for feature, has in abilities.items() if has)),
        attributes=overlaid(dict(backend.attributes()), base.attributes),
        utc_offset_s=host.utc_offset_s() if offset is None else int(offset.total_seconds()),
    )

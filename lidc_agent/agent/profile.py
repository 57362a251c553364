"""What an agent says of itself, from its settings."""

import socket

import msgspec

from lidc_agent.errors import LidcError
from lidc_agent.folder.layout import Folder
from lidc_agent.folder.settings import Settings
from lidc_agent.matching.ads import CLUSTER_ATTRIBUTES, check_not_built_in
from lidc_agent.net.address import WILDCARDS, join_address, split_address
from lidc_agent.protocol.gossip import Attributes, Profile


def addresses_of(settings: Settings) -> tuple[str, ...]:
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
    """All but the apps, which change while the agent runs."""
    settings, file = folder.settings, folder.settings_file
    attributes: Attributes = {}
    for name, value in settings.attributes.items():
        with file.at("attributes", name):
            check_not_built_in([name], CLUSTER_ATTRIBUTES)
            try:
                attributes |= msgspec.convert({name: value}, Attributes)
            except msgspec.ValidationError:
                raise LidcError(
                    "an attribute has a name of letters, digits and '_', and is a string, a number, "
                    "a boolean or a list of those"
                ) from None
    return Profile(addresses_of(settings), (), attributes, settings.resources.max_runtime_s)

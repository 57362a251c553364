"""Keys for tests that need no agent."""

from lidc_agent.trust.keystore import Keystore
from simulator.disk import SimStorage
from simulator.host import EPOCH, SimHost

NOW = EPOCH


class StillHost(SimHost):
    def now(self):
        return NOW


def make_org(root, name, label=None):
    keystore = Keystore(root / name, SimStorage())
    if not keystore.has("agent"):
        keystore.found_org(label or name, "main", "ada", StillHost(name))
    return keystore

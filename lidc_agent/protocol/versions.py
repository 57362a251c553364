"""The version numbers of messages, and the named features by which the protocol grows within one version.

A new request field that a runner must act on is a new feature. Add its name to FEATURES, and the field to
FEATURE_OF_FIELD. Such a request then goes only to runners whose profiles list the feature.
"""

from typing import Annotated

from msgspec import Meta

# Of the handshake and of sealed calls. Programs with different versions refuse each other.
PROTOCOL_VERSION = 2
# Of signed objects, such as manifests, permits and gossip records. They are stored, and cannot be signed again.
SIGNED_VERSION = 1
# Of the unsealed requests and answers of stock NDN clients.
PLAIN_VERSION = 1

FEATURES = ("executors", "gangs", "max-mem")
# Only an agent whose backend can run one job on several nodes lists this one.
MULTI_NODE = "multi-node"
# And only one that can run a command in the user's container image lists this.
IMAGES = "images"
# It also runs a command with several steps, each in its own image.
STEPS = "steps"
# A request that sets one of these fields needs the feature.
FEATURE_OF_FIELD = {
    "framework": "executors",
    "gang": "gangs",
    "max_memory_mib": "max-mem",
    "nodes": MULTI_NODE,
}

MAX_FEATURES = 128
Feature = Annotated[str, Meta(pattern=r"\A[a-z][a-z0-9-]{0,31}\Z")]
Features = Annotated[tuple[Feature, ...], Meta(max_length=MAX_FEATURES)]
SoftwareVersion = Annotated[str, Meta(pattern=r"\A[A-Za-z0-9.!+_-]{0,64}\Z")]


def upgrade_advice(remote: object, remote_version: int, local_version: int = PROTOCOL_VERSION) -> str:
    """Says which side must upgrade. It is worded for a person on the local side."""
    facts = f"{remote} speaks protocol {remote_version}, and this lidc-agent speaks protocol {local_version}"
    if remote_version < local_version:
        return f"{facts}; its admin must upgrade lidc-agent and restart it"
    return f"{facts}; upgrade lidc-agent here"

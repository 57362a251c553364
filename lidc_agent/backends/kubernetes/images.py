"""Which image a name stands for at present, by what the nodes hold. No I/O."""

from collections.abc import Iterable

from lidc_agent.apps.command import is_pinned
from lidc_agent.backends.kubernetes.objects import Node


def current(image: str, pull_policy: str | None, nodes: Iterable[Node]) -> str | None:
    """The image's digest, or None if the nodes disagree, or if each pod would ask the registry again."""
    if is_pinned(image):
        return image
    name = _in_full(image)
    if pull_policy == "Always" or (pull_policy is None and name.endswith(":latest")):
        return None
    digests = {
        next((digest_in(other) for other in held.names or () if is_pinned(other)), None)
        for node in nodes
        for held in node.status.images
        if name in map(_in_full, held.names or ())
    }
    return digests.pop() if len(digests) == 1 else None


def digest_in(reference: str) -> str:
    return reference.rpartition("@")[2]


def qualified(image: str) -> str:
    """With its registry: `python` is docker.io/library/python. containerd assumes that, but CRI-O refuses to."""
    registry, slash, path = image.partition("/")
    if not (slash and ("." in registry or ":" in registry or registry == "localhost")):
        registry, path = "docker.io", image
    if registry == "docker.io" and "/" not in path:
        path = f"library/{path}"
    return f"{registry}/{path}"


def _in_full(image: str) -> str:
    """As a node lists it: `python` is docker.io/library/python:latest."""
    name = qualified(image)
    return name if ":" in name.partition("/")[2] else f"{name}:latest"

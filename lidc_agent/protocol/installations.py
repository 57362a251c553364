"""Before a home reuses a cached result, it asks the cluster that made it whether the app's program has changed."""

from typing import Annotated

from msgspec import Meta

from lidc_agent.protocol.calls import Call, Nonce
from lidc_agent.protocol.codec import Digest, Model
from lidc_agent.protocol.gossip import MAX_APPS


class InstallationQuery(Model, frozen=True):
    app: Digest
    # Stays the same when the home asks again after `pending`.
    nonce: Nonce


class Installed(Model, frozen=True):
    # It is still being worked out, so ask again.
    pending: bool = False
    # A keyed digest of the app's program or image and of the site's settings for it. None if it cannot be known.
    installation: Digest | None = None
    # The digests of the cluster's apps of that name. It may have one that it has yet to announce.
    definitions: Annotated[tuple[Digest, ...], Meta(max_length=MAX_APPS)] = ()


INSTALLATION = Call("installation", "agent", InstallationQuery, Installed)

"""The apps of an overlay, each with the clusters that have it."""

from lidc_agent.protocol.offer import Offer
from lidc_agent.protocol.overview import ClusterView, Overview


def offered(seen: Overview) -> list[tuple[Offer, list[ClusterView]]]:
    """Sorted by name. Two different definitions under one name count as two apps."""
    found: dict[tuple[str, bytes], tuple[Offer, list[ClusterView]]] = {}
    for cluster in seen.clusters:
        for offer in cluster.apps if cluster.state != "left" else ():
            found.setdefault((str(offer).lower(), offer.digest), (offer, []))[1].append(cluster)
    return [found[key] for key in sorted(found)]

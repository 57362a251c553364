"""The nodes that have handed a job back because they could not isolate it. No I/O and no clock.

Jobs stay away from such a node for a while, and for twice as long each time that it does so again.
"""

from collections.abc import Sequence

from lidc_agent.backends.isolation import Mechanism

FIRST_REST_S, LONGEST_REST_S = 600.0, 86400.0


class UnfitNodes:
    def __init__(self) -> None:
        # By node and mechanism: until when the node is avoided, and for how long it was last avoided.
        self._lacks: dict[tuple[str, Mechanism], tuple[float, float]] = {}

    def failed(self, node: str, mechanisms: Sequence[Mechanism], now: float) -> None:
        for mechanism in mechanisms:
            until, rest_s = self._lacks.get((node, mechanism), (now, 0.0))
            if now >= until:
                rest_s = min(2 * rest_s or FIRST_REST_S, LONGEST_REST_S)
                self._lacks[node, mechanism] = now + rest_s, rest_s

    def lacking(self, mechanisms: Sequence[Mechanism], now: float) -> set[str]:
        """The nodes that have none of these."""
        resting = {key for key, (until, _) in self._lacks.items() if now < until}
        return {node for node, _ in resting if all((node, mechanism) in resting for mechanism in mechanisms)}

"""NVLink cliques, one of which a gang must stay in if its pods claim a ComputeDomain's channel.

The core can keep a gang within a rack, which is mostly a clique. Where it is not, or where only
some of a gang's pods claim a channel, a clique is chosen as any other topology domain is.
"""

from collections import Counter
from collections.abc import Iterable, Sequence

from tidecell.backends.kubernetes.claims.objects import Wish
from tidecell.backends.kubernetes.client.objects import Node, Pod
from tidecell.backends.kubernetes.cluster.cache import ClusterCache
from tidecell.backends.kubernetes.external import gangs, owners
from tidecell.backends.kubernetes.placement.constraints import constraints_of
from tidecell.backends.kubernetes.vocabulary import CLIQUE, RACK, SCHEDULER

# What a wish has in place of a clique's name until its gang runs. No label can have these values.
ITS_RACK, TO_CHOOSE = "(its rack)", "(to choose)"


class Cliques:
    """How cliques lie in racks, and which one each running gang has."""

    def __init__(self, cache: ClusterCache) -> None:
        self._cache = cache
        self._claimants: dict[gangs.GangKey, set[str]] = {}  # The uids in each family.
        self._in_racks: Counter[str] | None = None
        self._are_racks = True
        cache.pods.listeners.append(self._pod_changed)
        cache.devices.listeners.append(self._outdate)

    @property
    def are_racks(self) -> bool:
        """Whether no rack has two cliques, and no clique has two racks."""
        self._count()
        return self._are_racks

    def obstacle(self, node: Node, wanted: str) -> str | None:
        """What keeps a pod that wants that clique off a node."""
        if not (own := node.metadata.labels.get(CLIQUE)):
            return f"the lack of the label {CLIQUE}, which its ComputeDomain needs,"
        if wanted == ITS_RACK and self._count()[_rack_of(node)] > 1:
            return "a rack that is not one clique"
        if wanted not in (ITS_RACK, TO_CHOOSE, own):
            return "being outside the clique where its gang runs"
        return None

    def of_peers(self, pods: Sequence[Pod]) -> str:
        """The clique where other pods of their gang have channels, or are about to, if any."""
        cache, family, own = self._cache, gangs.family_of(pods[0]), {pod.uid for pod in pods}
        gang, job = gangs.gang_of(family, pods[0], (), cache), owners.job_of(pods[0])
        others = (uid for uid in self._claimants.get(family, ()) if uid not in own)
        peers = filter(None, map(cache.resident, others))
        # The Jobs of one JobSet may have been given a clique each.
        for peer in sorted(peers, key=lambda each: owners.job_of(each.pod) != job):
            is_peer = gangs.gang_of(family, peer.pod, (), cache) == gang
            if (
                is_peer
                and gangs.claims_a_channel(peer.pod, cache)
                and (node := cache.node(peer.node))
            ):
                return node.metadata.labels.get(CLIQUE, "")
        return ""

    def _count(self) -> Counter[str]:
        """How many cliques each rack has."""
        if self._in_racks is None:
            nodes = (n for n in self._cache.nodes.items.values() if n.metadata.labels.get(CLIQUE))
            pairs = {(_rack_of(node), node.metadata.labels[CLIQUE]) for node in nodes}
            self._in_racks = Counter(rack for rack, _ in pairs)
            self._are_racks = len(pairs) == len(self._in_racks) == len({c for _, c in pairs})
        return self._in_racks

    def _outdate(self, _: str | None) -> None:
        self._in_racks = None

    def _pod_changed(self, old: Pod | None, new: Pod | None) -> None:
        if old and _may_have_a_channel(old):
            self._claimants[family := gangs.family_of(old)].remove(old.uid)
            if not self._claimants[family]:
                del self._claimants[family]
        if new and _may_have_a_channel(new):
            self._claimants.setdefault(gangs.family_of(new), set()).add(new.uid)


def layout_for(wishes: Iterable[Wish | None]) -> dict[str, str]:
    """The field of a job by which the core keeps pods with those wishes in one clique."""
    return {"within": "rack"} if any(each and each.clique == ITS_RACK for each in wishes) else {}


def names_cliques(pod: Pod) -> bool:
    """Whether it says itself which clique it wants, as under a JobSet's exclusive placement."""
    own = constraints_of(pod)
    return CLIQUE in (*pod.spec.node_selector, *(term.key for term in (*own.near, *own.away)))


def _may_have_a_channel(pod: Pod) -> bool:
    return bool(pod.spec.resource_claims and pod.is_live and pod.spec.scheduler_name == SCHEDULER)


def _rack_of(node: Node) -> str:
    return node.metadata.labels.get(RACK) or node.metadata.labels[CLIQUE]

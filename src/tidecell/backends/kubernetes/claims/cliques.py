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
from tidecell.backends.kubernetes.external.layout_keys import segmenting_of, togetherness_of
from tidecell.backends.kubernetes.placement.constraints import constraints_of
from tidecell.backends.kubernetes.placement.levels import LevelLabels
from tidecell.backends.kubernetes.vocabulary import CLIQUE, SCHEDULER
from tidecell.specs.levels import RACK

# What a wish has in place of a clique's name until its gang runs. No label can have these values.
ITS_RACK, TO_CHOOSE = "(its rack)", "(to choose)"

_Rack = tuple[tuple[str, str], ...]  # The labels of its nodes.


class Cliques:
    """How cliques lie in racks, and which one each running gang has."""

    def __init__(self, cache: ClusterCache) -> None:
        self._cache = cache
        self._claimants: dict[gangs.GangKey, set[str]] = {}  # The uids in each family.
        self._in_racks: tuple[LevelLabels, Counter[_Rack]] | None = None
        cache.pods.listeners.append(self._pod_changed)

    @property
    def are_racks(self) -> bool:
        """Whether no rack has two cliques, and no clique has two racks."""
        return CLIQUE in self._cache.levels.by_label

    def obstacle(self, node: Node, wanted: str) -> str | None:
        """What keeps a pod that wants that clique off a node."""
        if not (own := node.metadata.labels.get(CLIQUE)):
            return f"the lack of the label {CLIQUE}, which its ComputeDomain needs,"
        if wanted == ITS_RACK and self._count()[self._rack_of(node.metadata.name)] > 1:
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

    def _count(self) -> Counter[_Rack]:
        """How many cliques each rack has."""
        levels = self._cache.levels
        if not (self._in_racks and self._in_racks[0] is levels):
            cliques = (
                (name, n.labels.get(CLIQUE)) for name, n in levels.configuration.nodes.items()
            )
            pairs = {(self._rack_of(name), clique) for name, clique in cliques if clique}
            self._in_racks = levels, Counter(rack for rack, _ in pairs)
        return self._in_racks[1]

    def _rack_of(self, name: str) -> _Rack:
        levels = self._cache.levels
        node = levels.configuration.nodes.get(name)
        return tuple(levels.domain_of(node, _level_in(levels)).items()) if node else ()

    def _pod_changed(self, old: Pod | None, new: Pod | None) -> None:
        if old and _may_have_a_channel(old):
            self._claimants[family := gangs.family_of(old)].remove(old.uid)
            if not self._claimants[family]:
                del self._claimants[family]
        if new and _may_have_a_channel(new):
            self._claimants.setdefault(gangs.family_of(new), set()).add(new.uid)


def layout_for(wishes: Iterable[Wish | None], levels: LevelLabels) -> dict[str, str]:
    """The field of a job by which the core keeps pods with those wishes in one clique."""
    is_needed = any(each and each.clique == ITS_RACK for each in wishes)
    return {"within": _level_in(levels)} if is_needed else {}


def are_in_cliques(segment_within: str | None, levels: LevelLabels) -> bool:
    """Whether each segment of that level lies in one clique."""
    depth = levels.depth_of(segment_within or levels.smallest)
    return CLIQUE in levels.by_label and depth >= levels.depth_of(levels.by_label[CLIQUE])


def names_cliques(pod: Pod, cache: ClusterCache) -> bool:
    """Whether it says itself which clique it wants, as under a JobSet's exclusive placement."""
    own, segments = constraints_of(pod), segmenting_of(pod, cache)
    if segments and are_in_cliques(segments.level, cache.levels):
        return True
    keys = [term.key for term in (*own.near, *own.away)]
    keys += (each.key for each in togetherness_of(pod, cache))
    return CLIQUE in (*pod.spec.node_selector, *keys)


def _may_have_a_channel(pod: Pod) -> bool:
    return bool(pod.spec.resource_claims and pod.is_live and pod.spec.scheduler_name == SCHEDULER)


def _level_in(levels: LevelLabels) -> str:
    """A Topology may give the cliques a level of another name."""
    return levels.by_label.get(CLIQUE, RACK)

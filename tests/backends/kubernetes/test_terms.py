"""A node constraint follows all that bears on it, and is worked out again for nothing else."""

from types import SimpleNamespace

from tests.backends.kubernetes.listed import Listed, decoded
from tests.kubernetes.objects import HOST, REQUIRED, an, away_from, nodes, pod, using, volume
from tidecell.backends.kubernetes.external.agones import Allocations
from tidecell.backends.kubernetes.external.disruption import DoNotDisrupt
from tidecell.backends.kubernetes.external.register import Register
from tidecell.backends.kubernetes.placement.constraints import candidates_of
from tidecell.backends.kubernetes.placement.disruption_budgets import Budgets
from tidecell.backends.kubernetes.placement.predicates import Predicates
from tidecell.backends.kubernetes.placement.terms import TermsKeeper


def on_port(number):
    return {"main": {"ports": [{"containerPort": number, "hostPort": number}]}}


class Waiting(Listed):
    """One pod that waits, on two nodes."""

    def __init__(self, **fields):
        super().__init__(*nodes(2))
        cache, self.reckoned = self.cache, 0
        found = candidates_of([(decoded("waits", **fields), None)], cache.selects)
        predicates = Predicates(cache)
        node_constraint = predicates.node_constraint

        def counted(*rule):
            self.reckoned += 1
            return node_constraint(*rule)

        predicates.node_constraint = counted
        budgets, undisturbed = Budgets(cache, lambda _: ()), DoNotDisrupt(cache, Register(cache))
        allocations = Allocations(cache, Register(cache))
        self._keeper = TermsKeeper(
            cache, predicates, budgets, undisturbed, allocations, lambda _: found
        )
        self._sync([SimpleNamespace(id=1, guest=None, pool="default")])

    def barred(self):
        self._sync([])
        return sorted(self._keeper.node_constraints_of(1)[0].barred)

    def _sync(self, new):
        self._keeper.sync(
            SimpleNamespace(steady=0, lacking_terms=lambda: new, accept=lambda _: None)
        )


def test_only_pods_with_its_host_port_bear_on_a_game_server():
    game = Waiting(**on_port(7000))
    game.show(pod("other", nodeName="n1", **on_port(7001)), *volume("unused", "n1"))
    assert (game.barred(), game.reckoned) == ([], 1)
    game.show(pod("rival", nodeName="n2", **on_port(7000)))
    assert game.barred() == ["n2"]
    game.delete("Pod", "rival")
    assert game.barred() == []
    assert ("n2" in game.cache.on, (7000, "TCP") in game.cache.ports) == (False, False)


def test_a_claim_and_its_volume_may_be_seen_in_either_order():
    made, claim = volume("disk", "n2")
    claim["status"] = {"phase": "Bound"}
    for first, second in ((made, claim), (claim, made)):
        reader = Waiting(**using("disk"))
        reader.show(first)
        assert reader.barred() == ["n1", "n2"]
        reader.show(second)
        assert reader.barred() == ["n1"]


def test_anti_affinity_follows_the_labels_of_namespaces_both_ways():
    def away_from_loud(app):
        affinity = away_from(app, HOST)
        [term] = affinity["podAntiAffinity"][REQUIRED]
        term["namespaceSelector"] = {"matchLabels": {"loud": "true"}}
        return affinity

    def namespace(loud):
        made = an("v1", "Namespace", "default")
        made["metadata"]["labels"] = {"loud": loud}
        return made

    waiting = Waiting(affinity=away_from_loud("noisy"))
    waiting.show(pod("noisy", nodeName="n1"))
    waiting.show(pod("shy", nodeName="n2", affinity=away_from_loud("waits")))
    assert waiting.barred() == []
    waiting.show(namespace("true"))
    assert waiting.barred() == ["n1", "n2"]
    waiting.show(namespace("false"))
    assert waiting.barred() == []

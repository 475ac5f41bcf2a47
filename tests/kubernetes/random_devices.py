"""A random cluster whose nodes publish devices, and whose pods claim them."""

from tests.kubernetes import dra
from tests.kubernetes.dra import A100, ATTRIBUTES, CAPACITY, CHANNEL, GPU, H100, MIG, NIC, wants
from tests.kubernetes.objects import name_of
from tests.kubernetes.random_cluster import RandomCluster

_PROFILES = (("1g.10gb", 0), ("1g.10gb", 1), ("2g.20gb", 2), ("3g.40gb", 4))
_OF_GPUS = (
    f"{ATTRIBUTES}.architecture == 'Hopper'",
    f"{ATTRIBUTES}.productName.lowerAscii().matches('^.*a100.*$')",
    f"{ATTRIBUTES}.cudaComputeCapability.isLessThan(semver('9.0.0'))",
    f"cel.bind(g, {ATTRIBUTES}, g.driverVersion.major() >= 570 && g.brand == 'Nvidia')",
    f"{CAPACITY}.memory.compareTo(quantity('80Gi')) >= 0",
    f"{ATTRIBUTES}.uuid.endsWith('-1') || {ATTRIBUTES}.uuid.endsWith('-2')",
    "device.attributes['resource.kubernetes.io'].pcieRoot != 'pci0000:00'",
    f"!has(device.attributes['{NIC}'].speed) && {ATTRIBUTES}.?numa.orValue(0) == 0",
)
_OF_MIG_DEVICES = (
    f"{ATTRIBUTES}.profile == '1g.10gb'",
    f"{ATTRIBUTES}.profile in ['2g.20gb', '3g.40gb']",
    f"{CAPACITY}.memory.isGreaterThan(quantity('15Gi'))",
    f"{CAPACITY}.multiprocessors.asInteger() == 14 && {ATTRIBUTES}.parentUUID.endsWith('-4')",
)


class RandomDevices(RandomCluster):
    """Its slices, claims and templates are in `storage` too."""

    def __init__(self, seed):
        super().__init__(seed)
        self._shared = []
        for node in self.nodes:
            self.storage += self._slices(
                name_of(node), "nvidia.com/gpu" in node["status"]["capacity"]
            )
        if self._one_in(2):
            fabric = dra.resource_slice("fabric", NIC, [dra.nic(1)])
            del fabric["spec"]["nodeName"]
            fabric["spec"]["allNodes"] = True
            self.storage.append(fabric)

    def pod(self, name):
        made, pick = super().pod(name), self.random.choice
        if self._one_in(5):
            return made
        spec, templates, shared = made["spec"], [], []
        spec["volumes"], spec["affinity"] = [], pick((spec["affinity"], {}))
        resources = spec["containers"][0]["resources"]
        resources["limits"].pop("nvidia.com/gpu", None)
        resources["requests"].pop("nvidia.com/gpu", None)
        for own in (f"{name}-{number}" for number in range(pick((1, 1, 1, 2)))):
            requests, match = self._claim()
            if not self._one_in(4):
                self.storage.append(dra.template(own, *requests, match=match))
                templates.append(own)
                continue
            if not self._shared or self._one_in(3):
                self.storage.append(dra.resource_claim(own, *requests, match=match))
                self._shared.append(own)
            shared.append(pick(self._shared[-2:]))
        spec |= dra.claiming(*templates, shared=dict.fromkeys(shared))
        return made

    def _node(self, name):
        """One in six keeps its device plugin."""
        made = super()._node(name)
        if not self._one_in(6):
            made["status"]["capacity"].pop("nvidia.com/gpu", None)
            labels = made["metadata"]["labels"]
            made["metadata"]["labels"] = {k: v for k, v in labels.items() if "nvidia" not in k}
        return made

    def _slices(self, name, has_plugin):
        pick, product = self.random.choice, self.random.choice((A100, H100))
        cards = [dra.gpu(name, number, product) for number in range(pick((0, 2, 4, 4)))]
        for card in range(4, pick((4, 4, 5, 6))):
            cards += [dra.mig(name, card, *each) for each in _PROFILES if not self._one_in(4)]
        if cards and not has_plugin:
            yield dra.resource_slice(name, GPU, cards)
        if self._one_in(2):
            yield dra.resource_slice(name, NIC, map(dra.nic, range(pick((0, 1)), 2)))
        if self._one_in(2):
            yield dra.channel_on(name)

    def _claim(self):
        """Its requests, and the attribute that they must match."""
        pick = self.random.choice
        if self._one_in(4):
            return pick(
                (
                    ([wants(GPU, 2)], dra.ROOT),
                    ([wants(), wants(NIC)], dra.ROOT),
                    ([wants(MIG), self._request(MIG, 1)], f"{GPU}/parentUUID"),
                )
            )
        if self._one_in(5):
            return [[self._request(), self._request()]], None
        admin = {"adminAccess": True} if self._one_in(10) else {}
        return [self._request() | admin], None

    def _request(self, class_name=None, count=None):
        pick = self.random.choice
        class_name = class_name or pick((GPU, GPU, GPU, MIG, MIG, NIC, CHANNEL))
        known = {GPU: _OF_GPUS, MIG: _OF_MIG_DEVICES}.get(class_name)
        selectors = [pick(known)] if known and self._one_in(2) else []
        count = count or (pick((1, 1, 1, 2, 3, "All")) if known else 1)
        return wants(class_name, count, *selectors)

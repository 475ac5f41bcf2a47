"""Random nodes, storage and pods, all from one seed."""

from random import Random

from tests.kubernetes import objects, storage
from tests.kubernetes.objects import HOST, REQUIRED, ZONE, an, name_of

CLASSES = {"spare": -10, "low": 100, "high": 1000, "polite": 5000, "vital": 1_000_000}

_NODES = 6
_APPS, _ZONES, _DISKS = ("red", "green", "blue"), ("x", "y", "z"), ("ssd", "hdd")
_EFFECTS = ("NoSchedule", "NoExecute", "PreferNoSchedule")
_PLAIN_DRIVER = "plain.example.com"


class RandomCluster:
    """`storage` grows with each pod that is drawn."""

    def __init__(self, seed):
        self.random = Random(seed)
        self.nodes = [self._node(f"n{number}") for number in range(1, _NODES + 1)]
        self.names = list(map(name_of, self.nodes))
        self.storage = [*self._classes(), *(self._free_volume(f"free-{i}") for i in range(12))]
        self._claims = []

    def priority_classes(self):
        for name, value in CLASSES.items():
            policy = {"preemptionPolicy": "Never"} if name == "polite" else {}
            yield (
                an("scheduling.k8s.io/v1", "PriorityClass", f"random-{name}", value=value) | policy
            )

    def residents(self):
        """Pods that fill about half of each node at the start."""
        for node in self.nodes:
            gpus = int(node["status"]["allocatable"].get("nvidia.com/gpu", 0))
            for number in range(self.random.randint(0, 3)):
                gpu = self.random.randint(0, gpus // 3)
                fields = self._standing() | {"cpu": self.random.randint(1, 2), "gpu": gpu}
                if self._one_in(8):
                    fields["affinity"] = {"podAntiAffinity": {REQUIRED: [self._term()]}}
                yield objects.pod(f"{name_of(node)}-{number}", nodeName=name_of(node), **fields)

    def pod(self, name):
        pick, fields = self.random.choice, self._standing()
        fields |= {"cpu": pick(("100m", "100m", 1, 2, 3, 5)), "gpu": pick((0, 0, 0, 0, 1, 2, 3, 4))}
        fields["tolerations"] = self._some(self._toleration, 2, one_in=2)
        fields["topologySpreadConstraints"] = self._spreads(fields["app"])
        volumes = self._some(self._volume, 2, one_in=2)
        # kube-scheduler wants two free volumes for a claim that a pod names twice.
        volumes = [
            each for i, each in enumerate(volumes) if each not in volumes[:i] or "ephemeral" in each
        ]
        fields["volumes"] = [each | {"name": f"v{i}"} for i, each in enumerate(volumes)]
        fields["affinity"] = {
            kind: {REQUIRED: terms}
            for kind in ("podAffinity", "podAntiAffinity")
            if (terms := self._some(self._term, 2, one_in=6))
        }
        if terms := self._some(self._node_term, 2, one_in=5):
            fields["affinity"]["nodeAffinity"] = {REQUIRED: {"nodeSelectorTerms": terms}}
        if self._one_in(10):
            fields["nodeSelector"] = {"disk": pick(_DISKS)}
        return objects.pod(name, **fields)

    def _one_in(self, count):
        return not self.random.randrange(count)

    def _some(self, make, most, one_in):
        count = self.random.choice((1, 1, most)) if self._one_in(one_in) else 0
        return [make() for _ in range(count)]

    def _node(self, name):
        pick = self.random.choice
        labels = {ZONE: pick(_ZONES), "disk": pick(_DISKS), "generation": str(pick((1, 2, 3)))}
        labels = {key: value for key, value in labels.items() if not self._one_in(8)}
        taint = {"key": pick(("spot", "team")), "value": pick("ab"), "effect": pick(_EFFECTS)}
        room = {"cpu": str(pick((6, 8, 12))), "pods": str(pick((5, 110, 110)))}
        made = objects.node(name, pick((0, 4, 8)), labels, [taint] * self._one_in(3), room)
        made["spec"]["unschedulable"] = self._one_in(15)
        return made

    def _standing(self):
        pick = self.random.choice
        fields = {"app": pick(_APPS), "labels": {"track": pick(("stable", "canary"))}}
        name = pick((None, *CLASSES))
        return fields | ({"priorityClassName": f"random-{name}"} if name else {})

    def _toleration(self):
        pick, key = self.random.choice, {"key": self.random.choice(("spot", "team"))}
        which = pick((key | {"operator": "Exists"}, key | {"value": pick("ab")}))
        return which | pick(({}, {}, {"effect": pick(_EFFECTS)}))

    def _node_term(self):
        pick = self.random.choice
        if self._one_in(6):
            field = {"key": "metadata.name", "operator": pick(("In", "NotIn"))}
            return {"matchFields": [field | {"values": [pick(self.names)]}]}
        key, operator, values = pick(
            (
                (ZONE, pick(("In", "NotIn")), self.random.sample(_ZONES, pick((1, 2)))),
                ("disk", pick(("Exists", "Exists", "DoesNotExist")), []),
                ("generation", pick(("Gt", "Lt")), ["2"]),
            )
        )
        return objects.terms(key, operator, *values)["nodeSelectorTerms"][0]

    def _selector(self, app):
        if self._one_in(4):
            values = self.random.sample(_APPS, 2)
            expression = {"key": "app", "operator": self.random.choice(("In", "NotIn"))}
            return {"labelSelector": {"matchExpressions": [expression | {"values": values}]}}
        keys = {"matchLabelKeys": ["track"]} if self._one_in(4) else {}
        return {"labelSelector": objects.selecting(app)} | keys

    def _term(self):
        pick = self.random.choice
        return self._selector(pick(_APPS)) | {"topologyKey": pick((HOST, HOST, ZONE))}

    def _spreads(self, app):
        pick, found = self.random.choice, []
        for key in (key for key in (HOST, ZONE) if self._one_in(5)):
            spread = self._selector(pick((app, app, *_APPS)))
            spread |= {"topologyKey": key, "maxSkew": pick((1, 1, 2))}
            spread["whenUnsatisfiable"] = pick(("DoNotSchedule",) * 3 + ("ScheduleAnyway",))
            if spread["whenUnsatisfiable"] == "DoNotSchedule" and self._one_in(4):
                spread["minDomains"] = pick((2, 4))
            for policy in ("nodeAffinityPolicy", "nodeTaintsPolicy"):
                spread[policy] = pick(("Honor", "Ignore"))
            found.append(spread)
        return found

    def _classes(self):
        pick = self.random.choice
        yield storage.storage_class("local")
        yield storage.storage_class("zonal", _PLAIN_DRIVER, self.random.sample(_ZONES, 2))
        yield storage.storage_class("counted", storage.DRIVER)
        yield storage.reports_capacity()
        for name in self.names:
            if not self._one_in(6):
                largest = {"maximumVolumeSize": f"{pick((5, 20))}Gi"} if self._one_in(3) else {}
                yield storage.capacity("counted", name, pick((5, 10, 50)), **largest)
            if self._one_in(2):
                yield storage.attaches(name, pick((1, 2, 3)))

    def _where(self):
        pick = self.random.choice
        return pick(({"where": pick(self.names)}, {"where": pick(_ZONES), "key": ZONE}))

    def _free_volume(self, name):
        pick = self.random.choice
        fields = self._where() | {"size": pick((5, 10, 20)), "labels": {"disk": pick(_DISKS)}}
        fields["accessModes"] = pick((["ReadWriteOnce"], ["ReadWriteOnce", "ReadWriteMany"]))
        fields["csi"] = {"driver": _PLAIN_DRIVER, "volumeHandle": name}
        return storage.free_volume(name, pick(("local", "local", "local", "zonal")), **fields)

    def _volume(self):
        pick = self.random.choice
        kind = pick(("bound", "waiting", "waiting", "ephemeral", "shared", "disk"))
        class_name, size = pick(("local", "zonal", "counted", "counted")), pick((1, 10, 20))
        if kind == "disk":
            target = {"targetPortal": "disk.invalid", "iqn": "iqn.2001-04.com.example:a", "lun": 0}
            return {"iscsi": target | {"readOnly": self._one_in(2)}}
        if kind == "ephemeral":
            return storage.ephemeral(class_name, size=size)["volumes"][0]
        if kind == "shared" and self._claims:
            return objects.using(pick(self._claims[-3:]))["volumes"][0]
        name = f"claim-{len(self._claims)}"
        self._claims.append(name)
        fields = {
            "accessModes": [pick(("ReadWriteOnce",) * 2 + ("ReadWriteMany", "ReadWriteOncePod"))]
        }
        if kind == "bound":
            where = pick((self._where(), {}, {"labels": {ZONE: pick(("x", "y__z"))}}))
            holder = {"namespace": "default", "name": name}
            self.storage.append(storage.free_volume(name, "", claimRef=holder, **where | fields))
            self.storage.append(objects.claim(name, volumeName=name, **fields))
        else:
            if class_name == "local" and self._one_in(3):
                fields["selector"] = {"matchLabels": {"disk": pick(_DISKS)}}
            self.storage.append(storage.waiting_claim(name, class_name, size, **fields))
        return objects.using(name)["volumes"][0]

"""Device classes, slices and claims, shaped as NVIDIA's DRA driver publishes them."""

from collections import Counter
from contextlib import contextmanager

from tests.kubernetes.audit import holds_a_node, node_of
from tests.kubernetes.objects import an, name_of, node
from tests.kubernetes.watching import Watch
from tests.live import eventually

V1 = "resource.k8s.io/v1"
API = f"/apis/{V1}"
GPU, MIG, DOMAIN = "gpu.nvidia.com", "mig.nvidia.com", "compute-domain.nvidia.com"
CHANNEL, NIC = "compute-domain-default-channel.nvidia.com", "nic.example.com"
CLIQUE, ROOT = "nvidia.com/gpu.clique", "resource.kubernetes.io/pcieRoot"
A100, H100 = "NVIDIA A100-SXM4-80GB", "NVIDIA H100 80GB HBM3"
ATTRIBUTES, CAPACITY = f"device.attributes['{GPU}']", f"device.capacity['{GPU}']"


def cel(*expressions):
    return [{"cel": {"expression": each}} for each in expressions]


def device_class(name, driver, sort=None, more=""):
    expression = f"device.driver == '{driver}'"
    expression += f" && device.attributes['{driver}'].type == '{sort}'{more}" if sort else ""
    return an(V1, "DeviceClass", name, spec={"selectors": cel(expression)})


CLASSES = (
    device_class(GPU, GPU, "gpu"),
    device_class(MIG, GPU, "mig"),
    device_class(CHANNEL, DOMAIN, "channel", f" && device.attributes['{DOMAIN}'].id == 0"),
    device_class(NIC, NIC),
)


def bare_node(name, labels=None, **fields):
    """It has no device plugin."""
    return node(name, gpu=0, labels=labels, **fields)


def _card(number, product):
    is_new = product == H100
    strings = {"productName": product, "brand": "Nvidia"}
    strings["architecture"] = "Hopper" if is_new else "Ampere"
    strings["resource.kubernetes.io/pciBusID"] = f"0000:{0x10 + 0x10 * number:02x}:00.0"
    strings[ROOT] = f"pci0000:{number // 2:02x}"
    versions = {"cudaComputeCapability": "9.0.0" if is_new else "8.0.0"}
    versions |= {"driverVersion": "580.65.6", "cudaDriverVersion": "13.0.0"}
    found = {key: {"string": value} for key, value in strings.items()}
    return found | {key: {"version": value} for key, value in versions.items()}


def gpu(on, number, product=A100):
    own = {"type": {"string": "gpu"}, "uuid": {"string": f"GPU-{on}-{number}"}}
    capacity = {"memory": {"value": "81559Mi" if product == H100 else "80Gi"}}
    return {
        "name": f"gpu-{number}",
        "attributes": _card(number, product) | own,
        "capacity": capacity,
    }


def mig(on, number, profile, start):
    name = f"gpu-{number}-mig-{profile.replace('.', '')}-9-{start}"
    strings = {"type": "mig", "profile": profile, "parentUUID": f"GPU-{on}-{number}"}
    own = {key: {"string": value} for key, value in (strings | {"uuid": f"MIG-{name}"}).items()}
    sizes = {"memory": f"{int(profile[3:-2]) * 1011}Mi", "multiprocessors": 14 * int(profile[0])}
    capacity = {key: {"value": str(value)} for key, value in sizes.items()}
    return {"name": name, "attributes": _card(number, A100) | own, "capacity": capacity}


def nic(number):
    return {"name": f"nic-{number}", "attributes": {ROOT: {"string": f"pci0000:{number:02x}"}}}


def resource_slice(on, driver, devices, generation=1, count=1, part=""):
    pool = {"name": on, "generation": generation, "resourceSliceCount": count}
    spec = {"driver": driver, "nodeName": on, "pool": pool, "devices": list(devices)}
    return an(V1, "ResourceSlice", f"{on}-{driver}{part}", spec=spec)


def gpus_on(on, count=8, product=A100):
    return resource_slice(on, GPU, (gpu(on, number, product) for number in range(count)))


def channel_on(on):
    devices = (
        {"name": f"{sort}-0", "attributes": {"type": {"string": sort}, "id": {"int": 0}}}
        for sort in ("channel", "daemon")
    )
    return resource_slice(on, DOMAIN, devices)


def wants(class_name=GPU, count=1, *expressions, **more):
    """A request's `exactly`, or one of its alternatives. A count of "All" is that mode."""
    amount = {"allocationMode": "All"} if count == "All" else {"count": count}
    return {"deviceClassName": class_name, "selectors": cel(*expressions)} | amount | more


def claim_spec(*requests, match=None, config=()):
    """A request that is a list is a prioritized one."""
    named = [
        {"name": f"r{i}", "firstAvailable": [a | {"name": f"a{j}"} for j, a in enumerate(each)]}
        if isinstance(each, list)
        else {"name": f"r{i}", "exactly": each}
        for i, each in enumerate(requests)
    ]
    constraints = [{"matchAttribute": match}] if match else []
    return {"devices": {"requests": named, "constraints": constraints, "config": list(config)}}


def template(name, *requests, namespace="default", **more):
    spec = {"spec": claim_spec(*requests, **more)}
    return an(V1, "ResourceClaimTemplate", name, namespace, spec=spec)


def resource_claim(name, *requests, namespace="default", **more):
    return an(V1, "ResourceClaim", name, namespace, spec=claim_spec(*requests, **more))


def claiming(*templates, shared=()):
    """Fields of a pod."""
    entries = [{"name": each, "resourceClaimTemplateName": each} for each in templates]
    return {"resourceClaims": entries + [{"name": n, "resourceClaimName": n} for n in shared]}


def results_of(claim):
    return claim["status"].get("allocation", {}).get("devices", {}).get("results", [])


class Devices:
    """The cluster's claims, and the checks that a kubelet and a driver would make of them."""

    def __init__(self, cluster):
        self.cluster, self.plane = cluster, cluster.plane
        self.twice = []  # Each device that two claims have had at once.
        self._holders = Counter()
        self._watch = Watch(self.plane, f"{API}/resourceclaims", self._count)
        cluster.apply(*CLASSES)

    def up(self, *slices, documents=None, labels=None):
        """Start Tidecell on the nodes of some slices. `labels` are by node."""
        names = dict.fromkeys(filter(None, (each["spec"].get("nodeName") for each in slices)))
        self.cluster.add(*(bare_node(name, (labels or {}).get(name)) for name in names))
        self.cluster.apply(*slices)
        return self.cluster.up([], documents)

    def claims(self):
        return self.plane.get(f"{API}/resourceclaims")["items"]

    def allocated(self):
        return sorted(name_of(each) for each in self.claims() if results_of(each))

    def of(self, app, count=1):
        """Wait until so many pods run. Gives the devices of each, as `NODE/DEVICE`."""
        self.cluster.runs(app, count)
        return sorted(eventually(lambda p=p: self.usable_by(p)) for p in self.cluster.running(app))

    def allocate(self, claim, on, *devices, consumers=()):
        """As another scheduler would."""
        path = f"{API}/namespaces/default/resourceclaims/{claim}"
        protection = {"finalizers": ["resource.kubernetes.io/delete-protection"]}
        self.plane.patch(path, {"metadata": protection}).raise_for_status()
        results = [{"request": "r0", "driver": GPU, "pool": on, "device": d} for d in devices]
        field = {"key": "metadata.name", "operator": "In", "values": [on]}
        selector = {"nodeSelectorTerms": [{"matchFields": [field]}]}
        status = {"allocation": {"devices": {"results": results}, "nodeSelector": selector}}
        status["reservedFor"] = [
            {"resource": "pods", "name": name_of(p), "uid": p["metadata"]["uid"]} for p in consumers
        ]
        self.plane.patch(f"{path}/status", {"status": status}).raise_for_status()

    @contextmanager
    def refusing(self, prefix):
        """Inside the block, the API server refuses any status for claims with that prefix."""
        group, name = "admissionregistration.k8s.io/v1", "refusal"
        rule = {"apiGroups": ["resource.k8s.io"], "apiVersions": ["*"], "operations": ["UPDATE"]}
        spec = {
            "matchConstraints": {
                "resourceRules": [rule | {"resources": ["resourceclaims/status"]}]
            },
            "validations": [{"expression": f"!object.metadata.name.startsWith('{prefix}')"}],
        }
        binding = {"policyName": name, "validationActions": ["Deny"]}
        self.cluster.apply(
            an(group, "ValidatingAdmissionPolicy", name, spec=spec),
            an(group, "ValidatingAdmissionPolicyBinding", name, spec=binding),
            resource_claim(f"{prefix}-trial", wants()),
        )
        trial = f"{API}/namespaces/default/resourceclaims/{prefix}-trial/status"
        try:
            eventually(lambda: not self.plane.patch(trial, {"status": {}}).is_success)
            yield
        finally:
            kinds = "validatingadmissionpolicybinding,validatingadmissionpolicy"
            self.cluster.kubectl("delete", kinds, name)
            eventually(lambda: self.plane.patch(trial, {"status": {}}).is_success)

    def close(self):
        self.cluster.tidecell.close()
        self._watch.close()
        self.cluster.kubectl("delete", "deployments,jobs", "--all", "--wait=false")
        eventually(self._clear)

    def _clear(self):
        is_done = self.cluster.clear_pods()
        templates = self.plane.get(f"{API}/resourceclaimtemplates")["items"]
        for each in (left := templates + self.claims()):
            kind = "resourceclaimtemplates" if each in templates else "resourceclaims"
            path = f"{API}/namespaces/{each['metadata']['namespace']}/{kind}/{name_of(each)}"
            self.plane.patch(path, {"metadata": {"finalizers": None}})
            self.plane.api.delete(path)
        for kind in ("resourceslices", "deviceclasses"):
            self.plane.api.delete(f"{API}/{kind}")
        return is_done and not left

    def usable_by(self, pod):
        """None until each of its claims is allocated on its node and reserved for it."""
        assert holds_a_node(pod)
        own = [
            claim
            for claim in self.claims()
            for each in claim["status"].get("reservedFor", ())
            if each["uid"] == pod["metadata"]["uid"]
        ]
        if len(own) < len(pod["spec"]["resourceClaims"]):
            return None
        found = []
        for claim in own:
            assert claim["metadata"]["finalizers"] == ["resource.kubernetes.io/delete-protection"]
            selector = claim["status"]["allocation"].get("nodeSelector", {})
            for term in selector.get("nodeSelectorTerms", ()):
                assert all(f["values"] == [node_of(pod)] for f in term.get("matchFields", ()))
            found += [f"{each['pool']}/{each['device']}" for each in results_of(claim)]
        return sorted(found)

    def _count(self, old, new):
        for claim, change in ((old, -1), (new, 1)):
            for each in results_of(claim) if claim else ():
                device = each["driver"], each["pool"], each["device"]
                self._holders[device] += change * (not each.get("adminAccess"))
                if self._holders[device] > 1:
                    self.twice.append(device)

"""Who owns the nodes, and what a job has been given of them."""

TENANTS = """
{kind: Tenant, name: a, guarantee: {cell: node, count: 2}}
---
{kind: Tenant, name: b, guarantee: {cell: node}}
---
{kind: Settings, resize_cooldown: 0}
"""


def booked(tidecell, job):
    replicas = tidecell.client.job(job)["replicas"]
    return sorted([each["node"], gpu] for each in replicas for gpu in each["gpus"])

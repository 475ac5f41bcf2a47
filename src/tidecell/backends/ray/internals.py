"""The private parts of Ray that this back end uses. Any release of Ray may change them."""

import ray

from tidecell.node.private_ray import version_fault
from tidecell.specs import InputError

# This comes before the imports, which are the first thing that another version would break.
if fault := version_fault(ray.__version__):
    raise InputError(f"{fault}; install Tidecell with its extra [ray], which has the right one")

from ray._private import ray_constants, services
from ray._private.state import available_resources_per_node, jobs

__all__ = ["available_resources_per_node", "jobs", "ray_constants", "services"]

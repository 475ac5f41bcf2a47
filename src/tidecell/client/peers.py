"""`tidecell.addresses`, for a job's own program."""

import json
import os
import re
from contextlib import suppress
from pathlib import Path


def addresses(role: str = "main") -> list[str | None]:
    """The `host:port` of each replica of a role in this job, by index, as they are now.

    None stands for one that is not running just now. On Kubernetes they are names, each of which
    leads to a replica's replacement too.
    """
    with suppress(KeyError, OSError):
        return list(json.loads(Path(os.environ["TIDECELL_PEERS_FILE"]).read_bytes())[role])
    variable = f"TIDECELL_ADDRESSES_{re.sub('[^A-Z0-9]', '_', role.upper())}"
    if variable not in os.environ:
        raise LookupError(f"this is no replica of a job with the role {role!r}")
    return [*filter(None, os.environ[variable].split(","))]

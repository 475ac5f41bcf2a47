"""An allocation's key and its job's token, in a private file that a variable names.

They are not variables themselves, since many scripts print their environment into their output.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import IO, NamedTuple

VARIABLE = "TIDECELL_SLURM_FILE"


class Credentials(NamedTuple):
    """Both are empty outside a job."""

    key: str = ""  # In hexadecimal.
    token: str = ""

    def write_to(self, file: IO[bytes]) -> None:
        file.write(json.dumps(self._asdict()).encode())
        file.flush()


def credentials_in(environment: Mapping[str, str]) -> Credentials:
    try:
        return Credentials(**json.loads(Path(environment[VARIABLE]).read_bytes()))
    except (KeyError, OSError, ValueError):  # The file goes when the job ends.
        return Credentials()

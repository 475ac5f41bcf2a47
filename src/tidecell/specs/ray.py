"""The parts of documents that only the Ray back end reads."""

from typing import Annotated

from pydantic import AfterValidator, JsonValue

from tidecell.specs.base import matching

LONGEST_INVITATION = 30 * 86400  # Of a line with which machines join.
RAY_FIELDS = ("runtime_env", "upload", "archive")

RuntimeEnv = dict[str, JsonValue]
Digest = Annotated[str, AfterValidator(matching(r"[0-9a-f]{64}", "the SHA-256 of an archive"))]
Driver = Annotated[str, AfterValidator(matching(r"[0-9a-f]{8}", "the id of a Ray job"))]

"""Reason codes are public, so the reference lists just those that the source can give."""

import re
from pathlib import Path

import pytest

from tests.reason_codes import Source

ROOT = Path(__file__).parents[1]
# Values of types that become codes, which an `if` on the way keeps from being given.
NEVER_GIVEN = {
    "exited",
    "over_disk",
    "over_memory",
    "request_pending",
    "shrunk",
    "unchanged",
    "would_give_up",
}
SAMPLE = """
class Reason:
    code: str
class Cause(StrEnum):
    A = "member"
class Step:
    kind: Literal["go"]
LAST = "constant"
def _refuse(message, code):
    return Reason(code)
def decide(cause: Cause, step: Step, old: Reason):
    Reason(cause.value), Reason(f"would_{step.kind}"), Reason(old.code), _refuse("", "passed")
    Reason(code=LAST if step else "plain")
"""


def test_the_reference_lists_every_code_and_no_other():
    cells = re.findall(r"(?m)^\| (`.*?) \|", (ROOT / "docs/reasons.md").read_text())
    assert set(re.findall(r"\w+", " ".join(cells))) == Source(ROOT / "src").codes - NEVER_GIVEN


def test_codes_are_followed_to_their_source_or_else_it_is_an_error(tmp_path):
    (tmp_path / "a.py").write_text(SAMPLE)
    assert Source(tmp_path).codes == {"member", "would_go", "passed", "constant", "plain"}
    (tmp_path / "b.py").write_text("Reason(compute())")
    with pytest.raises(AssertionError, match=r"b\.py:1: cannot tell"):
        _ = Source(tmp_path).codes

"""The command that carries out a remedy of `tidecell why`."""

from tidecell.messages.access import User
from tidecell.messages.changeable import CHANGEABLE, is_in_place
from tidecell.messages.reasons import Reason
from tidecell.messages.records import WorkloadRecord
from tidecell.server.job_changes.rights import may_change


def add_command(remedy: Reason, record: WorkloadRecord, reader: User) -> None:
    """Only if that reader's command would be accepted now (rule 13)."""
    key, value = str(remedy.facts["field"]), remedy.facts["value"]
    if record.guest or record.job.driver or key not in CHANGEABLE or not may_change(reader, record):
        return
    if record.replicas and not is_in_place(key):
        return
    option = f"--{key.replace('_', '-')}"
    words = f"--unset {key}" if not value else option if key == "borrow" else f"{option} {value}"
    remedy.facts["command"] = command = f"tidecell update {record.id} {words}"
    remedy.reword(f"{remedy}; run `{command}`")

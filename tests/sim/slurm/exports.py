"""Small exports, written as sacct prints them."""

from tidecell.sim.slurm.history import read_history

RECORD = {
    "JobID": "1",
    "JobName": "train",
    "Account": "vision",
    "Partition": "gpu",
    "State": "COMPLETED",
    "Submit": "2027-01-08T09:00:00",
    "Start": "2027-01-08T09:05:00",
    "End": "2027-01-08T10:05:00",
    "Elapsed": "01:00:00",
    "AllocTRES": "billing=8,cpu=8,gres/gpu=2,mem=32G,node=1",
    "NodeList": "g1",
}


def export(*changes, fields=None, end=""):
    """Each record is the usual one with some changes. None leaves a field out."""
    records = [RECORD | {"JobID": str(n)} | change for n, change in enumerate(changes, 1)]
    fields = fields or list({key: 0 for each in records for key in each if each[key] is not None})
    rows = [fields, *([each.get(field, "") for field in fields] for each in records)]
    return "".join(f"{'|'.join(row)}{end}\n" for row in rows)


def history_of(folder, text, fields=None):
    (folder / "sacct.txt").write_bytes(text.encode())
    return read_history(folder / "sacct.txt", fields)

"""A workload's whole log as plain text, to read or to download."""

from collections.abc import Iterator

from fastapi import APIRouter
from fastapi.responses import StreamingResponse

from tidecell.backends.protocol import Backend
from tidecell.node.logs import Output
from tidecell.server.api.job_routes import One
from tidecell.server.api.log_routes import GONE, had_log
from tidecell.server.api.parameters import TheWriter
from tidecell.server.api.service_routes import Status
from tidecell.specs.jobs import MAIN_ROLE

router = APIRouter(include_in_schema=False)

_LONGEST_LINE = 2**20  # A labelled line is broken there, so that memory stays bounded.
_HEADERS = {
    # A job chooses these bytes, so no browser may take them for a page.
    "Content-Security-Policy": "sandbox",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


@router.get("/jobs/{job}/log.txt")
def get_job_log(writer: TheWriter, record: One, download: bool = False) -> StreamingResponse:
    outputs = _outputs(writer.backend, record.id, had_log(record))
    is_several = record.job.most_replicas > 1 or record.attempts > record.starts
    pieces = _labelled(outputs) if is_several else (each.data for each in outputs)
    return _as_text(pieces, f"{record.job.name}-{record.id}", download)


@router.get("/services/{service}/log.txt")
def get_service_log(writer: TheWriter, status: Status, download: bool = False) -> StreamingResponse:
    record = status.record
    pieces = _labelled(_outputs(writer.backend, record.id, False))
    return _as_text(pieces, f"{record.document.name}-{record.id}", download)


def _as_text(pieces: Iterator[bytes], name: str, download: bool) -> StreamingResponse:
    place = f'{"attachment" if download else "inline"}; filename="{name}.log"'
    headers = _HEADERS | {"Content-Disposition": place}
    return StreamingResponse(_joined(pieces), media_type="text/plain", headers=headers)


def _joined(pieces: Iterator[bytes]) -> Iterator[bytes]:
    """Each piece that is sent costs a turn of the event loop, so small ones go together."""
    data = bytearray()
    for piece in pieces:
        data += piece
        if len(data) >= 2**18:
            yield bytes(data)
            data.clear()
    yield bytes(data)


def _outputs(backend: Backend, workload: int, is_expected: bool) -> Iterator[Output]:
    """Up to where the log ended when this began, however fast it grows."""
    cursor, end = 0, backend.read_log(workload, -1).end
    while True:
        excerpt = backend.read_log(workload, cursor)
        yield from excerpt.outputs if excerpt.exists or not is_expected else [GONE]
        if not excerpt.more or (cursor := excerpt.end) >= end:
            return


def _labelled(outputs: Iterator[Output]) -> Iterator[bytes]:
    unfinished: dict[tuple[bytes, str], bytes] = {}
    for each in outputs:
        role = "" if each.role == MAIN_ROLE else f"{each.role} "
        label = b"" if each.gap else f"[{role}{each.replica}] ".encode()
        *lines, rest = (unfinished.pop((label, each.stream), b"") + each.data).split(b"\n")
        if len(rest) >= _LONGEST_LINE:
            lines.append(rest)
        elif rest:
            unfinished[label, each.stream] = rest
        yield b"".join(label + line + b"\n" for line in lines)
    yield b"".join(label + rest + b"\n" for (label, _), rest in unfinished.items())

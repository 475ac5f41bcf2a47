"""Each node's record of faults and failed jobs."""

from pydantic import TypeAdapter
from sqlalchemy import Connection, select

from tidecell.messages.health import NodeHistory
from tidecell.store.rows import replace_rows
from tidecell.store.schema import node_histories

_HISTORY = TypeAdapter(NodeHistory)


def write_histories(connection: Connection, histories: dict[str, NodeHistory | None]) -> None:
    kept = ((node, each) for node, each in histories.items() if each)
    rows = [{"node": node, "record": _HISTORY.dump_json(each).decode()} for node, each in kept]
    replace_rows(connection, node_histories, [{"node": node} for node in histories], rows)


def read_histories(connection: Connection) -> dict[str, NodeHistory]:
    rows = connection.execute(select(node_histories))
    return {row.node: _HISTORY.validate_json(row.record) for row in rows}

"""The answers to requests that had an idempotency key."""

import time
from dataclasses import asdict

from sqlalchemy import Connection, bindparam, insert, select

from tidecell.store.commits import Answer
from tidecell.store.schema import answers

_BY_KEY = select(answers).where(
    answers.c.user == bindparam("user"), answers.c.key == bindparam("key")
)


def write_answers(connection: Connection, given: list[Answer]) -> None:
    if given:
        connection.execute(insert(answers), [asdict(each) for each in given])


def read_answer(connection: Connection, user: str, key: str) -> Answer | None:
    row = connection.execute(_BY_KEY, {"user": user, "key": key}).first()
    return Answer(*row) if row else None


def forget_answers(connection: Connection) -> None:
    connection.execute(answers.delete().where(answers.c.expires_at < time.time()))

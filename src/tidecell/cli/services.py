"""`tidecell scale`, `approve` and `review`."""

import time
from pathlib import Path
from typing import Annotated

import typer

from tidecell.cli.answers import print_event
from tidecell.cli.options import Format, OutputOption, StateOption, connect, parsed
from tidecell.cli.screen.completion import workload_names
from tidecell.cli.terminal import clock, print_json, say, title
from tidecell.specs import InputError
from tidecell.specs.errors import quote
from tidecell.specs.quantities import parse_count, plural

ServiceArgument = Annotated[
    str, typer.Argument(help="A service's id, NAME or TENANT/NAME.", autocompletion=workload_names)
]
EventArgument = Annotated[str, typer.Argument(help="An event's name.")]


def scale(
    service: ServiceArgument,
    replicas: Annotated[int, typer.Argument(min=0)],
    state: StateOption = None,
) -> None:
    """Set the size of a service that does not scale by itself."""
    found = connect(state).scale(service, replicas)
    held = f"; an event or a pause holds it at {found['wanted']:,}" * (found["wanted"] > replicas)
    say(f"{title(found)} scales to {plural(replicas, 'replica')}{held}")


def approve(
    event: EventArgument,
    replicas: Annotated[
        list[str] | None,
        typer.Option(metavar="[SERVICE=]N", help="In place of the plan's. May be repeated."),
    ] = None,
    digest: Annotated[
        str | None, typer.Option(help="As `describe event` gave it. A changed event is refused.")
    ] = None,
    state: StateOption = None,
) -> None:
    """Book an event's seats. Its plan then runs unattended."""
    client, counts = connect(state), {}
    for item in replicas or ():
        name, _, count = item.rpartition("=")
        names = [name] if name else list(client.event(event)["spec"]["services"])
        if len(names) > 1:
            raise InputError(
                f"--replicas: {quote(item)} needs a service, such as {names[0]}={count}"
            )
        counts[names[0]] = parsed("replicas", parse_count, count)
    print_event(client.approve(event, counts, digest))


def review(
    event: EventArgument,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The chart; EVENT-review.html by default.")
    ] = None,
    back: Annotated[int, typer.Option(min=0, help="Occurrences before the latest.")] = 0,
    output: OutputOption = Format.TEXT,
    state: StateOption = None,
) -> None:
    """Draw an event's forecast, replicas and load, and say what went wrong, if anything."""
    answer = connect(state).review(event, back)
    if output is Format.JSON:
        print_json(answer["items"])
        return
    from pydantic import TypeAdapter

    from tidecell.ledger.reviews import Review
    from tidecell.reports.pages import render_review

    reviews = TypeAdapter(list[Review]).validate_python(answer["items"])
    began, out = clock(reviews[0].step.start), out or Path(f"{event}-review.html")
    try:
        out.write_text(
            render_review(reviews, f"{began} {time.strftime('%Z')}", answer["time"]), "utf-8"
        )
    except OSError as error:
        raise InputError(f"--out {out}: {error.strerror}") from None
    say(f"{event} began at {began}.")
    for each in reviews:
        evicted = f" Growing took {plural(len(each.evictions), 'eviction')}." * bool(each.evictions)
        say(f"{each.service}: {' '.join(verdict.message for verdict in each.verdicts)}{evicted}")
    say(f"The chart is {out}")

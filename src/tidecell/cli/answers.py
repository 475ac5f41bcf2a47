"""The server's answers, in sentences."""

import time

from tidecell.cli.terminal import Data, clock, note, print_table, say, title
from tidecell.specs.quantities import format_seconds, plural

_TIMED_OUT = 124  # As timeout(1) has it.


def print_why(why: Data, verb: str = "is") -> None:
    state, message = why["state"], why["reason"]["message"]
    heading = {"succeeded": "has succeeded", "failed": "has failed", "cancelled": "was cancelled"}
    stands = heading.get(state, f"{verb} {state}")
    is_service = "wanted" in why["reason"]["facts"]
    if is_service or message.startswith(f"it {stands}"):
        say(f"{title(why)}{message.removeprefix('it')}.")
    elif message == f"it {state}":
        say(f"{title(why)} {stands}.")
    else:
        say(f"{title(why)} {stands}: {message}.")
    if why["blockers"]:
        say("In the way:")
        rows = [
            (title(b) if b["id"] else b["name"], b["priority"], _gpus(b["gpus"]))
            for b in why["blockers"]
        ]
        print_table(rows, indent="  ")
    if why["remedy"]:
        say(f"To start now: {why['remedy']['message']}.")
    if (start := why["estimated_start"]) is not None:
        left = format_seconds(max(0.0, start - time.time()))
        say(f"Estimated start: in {left}, at {clock(start)}.")
    if why["last_stop"]:
        say(f"Earlier, {why['last_stop']['message']}.")


def print_change(change: Data) -> None:
    for each in change["documents"]:
        name, result = each["name"], each["result"]
        if each["count"] > 1:
            last = each["id"] + each["count"] - 1
            name = (
                f"{each['tenant']}/{name} ({plural(each['count'], 'job')}, {each['id']} to {last})"
            )
        elif each["id"] is not None:
            name = title(each)
        elif each.get("tenant"):
            name = f"{each['tenant']}/{name}"
        say(f"{each['kind']} {name} {'would be ' if change['dry_run'] else ''}{result}")
    for warning in change["warnings"]:
        note(f"warning: {warning['message']}")
    for event in change["plan"]:
        say(event["message"])
    for why in change["waits"]:
        print_why(why, verb="would be")
    if change["dry_run"]:
        say("This was a dry run: nothing was changed.")


def print_event(event: Data) -> None:
    say(f"Event {event['name']} is {event['state']}.")
    for plan in event["plans"]:
        step, replicas = plan["step"], plan["replicas"]
        size = (
            f"grow to {plural(replicas, 'replica')}" if replicas else "grow, but how far is unknown"
        )
        version = event["spec"]["services"][step["service"]]["version"]
        steps = [
            (step["grow_at"], f"{size}: {plan['basis']}"),
            *([(step["load_at"], f"roll out version {version}")] if version else []),
            (step["start"], "the event starts"),
            (step["end"], "it ends"),
            (step["shrink_at"], "shrink to what its load needs"),
        ]
        say(f"{step['service']}:")
        ordered = sorted(steps, key=lambda each: each[0])
        print_table(((clock(at, zone=True), what) for at, what in ordered), indent="  ")
    if event["state"] == "proposed":
        command = f"tidecell approve {event['name']} --digest {event['digest']}"
        say(f"An admin of its tenant books the seats with `{command}`.")


def exit_code(jobs: list[Data]) -> int:
    """That of the first job that did not succeed."""
    for job in jobs:
        if job["state"] != "succeeded":
            return job["exit_code"] or (_TIMED_OUT if job["outcome"] == "timed_out" else 1)
    return 0


def _gpus(count: float) -> str:
    return f"{count:g} GPU{'' if 0 < count <= 1 else 's'}"

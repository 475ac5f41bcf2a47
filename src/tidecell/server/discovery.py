"""The writer's first step: bringing the stored cluster into line with the machine as it is now."""

from tidecell.backends.local_hardware import NODE, LocalHardware
from tidecell.messages.inputs import Apply, SetHealth
from tidecell.messages.reasons import Reason, RefusedError
from tidecell.server.batch import Batch
from tidecell.store import Discovery


def adopt_hardware(
    batch: Batch, hardware: LocalHardware, uuids: tuple[str, ...], stored: Discovery | None
) -> None:
    """Hardware that work or guarantees rest on is kept, with missing GPUs broken."""
    core, found = batch.core, hardware.found
    if stored == Discovery(found, (), uuids):
        return
    # A mark belongs to a card, whose number may have changed.
    marks = core.nodes()[0].broken_gpus if stored and stored.uuids and uuids else []
    marked = {uuid for gpu, uuid in enumerate(stored.uuids if stored else ()) if gpu in marks}
    marked -= {""}  # A card that does not answer is marked anew by the first sample.
    if marks:
        batch.accept(SetHealth(NODE, False, tuple(marks)))
    if stored and (back := tuple(gpu for gpu in stored.missing_gpus if gpu < found.gpu)):
        batch.accept(SetHealth(NODE, False, back))
    configuration = hardware.rediscovered(core.configuration, stored.node_type if stored else None)
    try:
        batch.accept(Apply(configuration=configuration))
        batch.commit.discovery = Discovery(found, (), uuids)
    except RefusedError as error:
        assert stored, "nothing rests on hardware that was never seen"
        known = core.configuration.node_types[core.configuration.nodes[NODE].type]
        message = f"this machine is now {found.name}, but is kept as {known.name}: {error}"
        batch.alert(Reason("hardware_changed", message))
        if missing := tuple(range(found.gpu, known.gpu)):
            batch.accept(SetHealth(NODE, True, missing))
        batch.commit.discovery = Discovery(stored.node_type, missing, uuids)
    cards = range(core.configuration.node_types[core.configuration.nodes[NODE].type].gpu)
    if still := tuple(gpu for gpu, uuid in zip(cards, uuids, strict=False) if uuid in marked):
        batch.accept(SetHealth(NODE, True, still))

"""What part of a card a MIG instance is, from the name of its profile."""

import re
from fractions import Fraction

PROFILE = re.compile(r"(?:([1-7])c\.)?([1-7])g\.([1-9][0-9]{0,3})gb")
_GI = 2**30
_COMPUTE_SLICES, _MEMORY_SLICES = 7, 8


def instance_of(profile: str, card_memory: int) -> tuple[Fraction, int] | None:
    """Its part of a card, which is the larger of its compute and its memory, and its memory."""
    if not (match := PROFILE.match(profile)):
        return None
    slices, memory = int(match[2]), int(match[3]) * _GI
    # A profile's name rounds its memory. On every card, three slices come with half of it.
    eighths = round(_MEMORY_SLICES * memory / card_memory) if card_memory else 4 * (slices == 3)
    part = min(
        Fraction(1), max(Fraction(slices, _COMPUTE_SLICES), Fraction(eighths, _MEMORY_SLICES))
    )
    own = Fraction(int(match[1] or slices), slices)  # Compute instances divide it further.
    return part * own, int(memory * own)

"""Estimates a CUDA card's speeds from its properties, with no clock."""

from __future__ import annotations

from typing import Any, NamedTuple


# The shares of the peak rates that large matmuls and element-wise kernels reach.
_MATMUL_SHARE, _MEMORY_SHARE = 0.6, 0.8
# From each compute capability on, the FLOPs of one multiprocessor in one cycle: on its
# tensor cores with float32 sums, and without them. Most cards of 8.6, 8.9 and 12 are
# consumer cards, whose tensor cores are slower.
_PER_CYCLE = {
    (0, 0): (128, 128),
    (7, 0): (1024, 128),
    (8, 0): (2048, 128),
    (8, 6): (512, 256),
    (9, 0): (4096, 256),
    (10, 0): (8192, 256),
    (12, 0): (512, 256),
}
# No property gives the link. These are the speeds of PCIe 3, 4 and 5 with 16 lanes.
_LINKS = {(0, 0): 1.2e10, (8, 0): 2.5e10, (9, 0): 5e10}


class CardRates(NamedTuple):
    """In FLOPs or bytes a second."""

    float16: float
    bfloat16: float
    tf32: float
    float32: float
    memory: float
    link: float


def rates_of(card: Any) -> CardRates:
    """Work out rates from a card's properties. A missing one is taken from an A100."""
    capability = card.major, card.minor
    narrow, wide = _PER_CYCLE[max(x for x in _PER_CYCLE if x <= capability)]
    hertz = 1e3 * getattr(card, "clock_rate", 1_410_000)
    cycles = _MATMUL_SHARE * card.multi_processor_count * hertz
    # Memory moves data on both edges of its clock.
    transfers = 2e3 * getattr(card, "memory_clock_rate", 1_215_000)
    has_bfloat16 = card.major >= 8
    return CardRates(
        float16=narrow * cycles,
        bfloat16=(narrow if has_bfloat16 else wide) * cycles,
        tf32=max(narrow / 2 * has_bfloat16, wide) * cycles,
        float32=wide * cycles,
        memory=_MEMORY_SHARE * transfers * getattr(card, "memory_bus_width", 5120) / 8,
        link=_LINKS[max(x for x in _LINKS if x <= capability)],
    )

"""The speed of each kind of GPU, by the name that its driver gives it."""

import re
from typing import NamedTuple


class Card(NamedTuple):
    """The speeds of one kind of GPU."""

    #: The peak in dense 16-bit products with fp32 sums.
    tflops: float
    #: The GB a second that a collective sends to another GPU of the host: about two thirds of
    #: what NVLink or PCIe carries in one direction.
    bandwidth: float


_PCIE = 20
#: A card's name has all the words of its key. The first key that matches is used.
_CARDS = {
    "B200": Card(2250, 600),
    "GH200": Card(989, 300),
    "H200 NVL": Card(835, _PCIE),
    "H200": Card(989, 300),
    "H100 PCIE": Card(756, _PCIE),
    "H100 NVL": Card(835, _PCIE),
    "H100": Card(989, 300),
    "H800 PCIE": Card(756, _PCIE),
    "H800": Card(989, 135),
    "H20": Card(148, 300),
    "A100 PCIE": Card(312, _PCIE),
    "A100": Card(312, 200),
    "A800 PCIE": Card(312, _PCIE),
    "A800": Card(312, 135),
    "L40S": Card(362, _PCIE),
    "L40": Card(181, _PCIE),
    "L4": Card(121, _PCIE),
    "A40": Card(150, _PCIE),
    "A10": Card(125, _PCIE),
    "RTX A6000": Card(155, _PCIE),
    "T4": Card(65, _PCIE / 2),
}


def card_named(name: str) -> Card | None:
    words = set(re.split(r"[\s-]+", name.upper()))
    return next((card for key, card in _CARDS.items() if words.issuperset(key.split())), None)

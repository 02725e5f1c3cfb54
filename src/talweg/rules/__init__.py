"""The update rules: maths only, written once against the array namespace."""

from talweg.rules.adafactor import Adafactor
from talweg.rules.adam import Adam, AdamW
from talweg.rules.base import Rule, Scalars, Slot
from talweg.rules.muon import Muon
from talweg.rules.quasi_hyperbolic import QHM, QHAdam
from talweg.rules.sgd import SGD
from talweg.rules.shampoo import Shampoo
from talweg.rules.sign import AddSign, PowerSign
from talweg.rules.soap import SOAP
from talweg.schedules.base import Beta, Rate

__all__ = [
    "QHM",
    "SGD",
    "SOAP",
    "Adafactor",
    "Adam",
    "AdamW",
    "AddSign",
    "Beta",
    "Muon",
    "PowerSign",
    "QHAdam",
    "Rate",
    "Rule",
    "Scalars",
    "Shampoo",
    "Slot",
]

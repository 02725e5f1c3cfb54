"""The update rules, and all that it takes to write one. Their maths is written against `Ops`."""

from talweg._config import Count, Fraction, NonNegative, Positive, Size
from talweg.layout import Layout, View
from talweg.ops import Ops
from talweg.rules.adafactor import Adafactor
from talweg.rules.adagrad import Adagrad
from talweg.rules.adam import Adam, AdamW
from talweg.rules.ademamix import AdEMAMix
from talweg.rules.base import MatrixRule, Preconditioner, Rule, Scalars, Slot
from talweg.rules.cautious import Cautious
from talweg.rules.lamb import LAMB
from talweg.rules.lion import Lion
from talweg.rules.muon import Muon
from talweg.rules.prodigy import Prodigy
from talweg.rules.quasi_hyperbolic import QHM, QHAdam
from talweg.rules.rmsprop import RMSprop
from talweg.rules.schedule_free import ScheduleFree
from talweg.rules.sgd import SGD
from talweg.rules.shampoo import Shampoo
from talweg.rules.sign import AddSign, PowerSign
from talweg.rules.soap import SOAP
from talweg.rules.wrapper import Wrapper
from talweg.schedules.base import Beta, Rate

__all__ = [
    "LAMB",
    "QHM",
    "SGD",
    "SOAP",
    "AdEMAMix",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamW",
    "AddSign",
    "Beta",
    "Cautious",
    "Count",
    "Fraction",
    "Layout",
    "Lion",
    "MatrixRule",
    "Muon",
    "NonNegative",
    "Ops",
    "Positive",
    "PowerSign",
    "Preconditioner",
    "Prodigy",
    "QHAdam",
    "RMSprop",
    "Rate",
    "Rule",
    "Scalars",
    "ScheduleFree",
    "Shampoo",
    "Size",
    "Slot",
    "View",
    "Wrapper",
]

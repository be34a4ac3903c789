"""Recognizes operators that a program spells out, and drops copies that only feed them."""

from graphlathe.passes.fusion import activations, attention, broadcasts, norms, views
from graphlathe.rewriting.driver import applying

fusion = applying(broadcasts.RULES, norms.RULES, activations.RULES, attention.RULES, views.RULES)

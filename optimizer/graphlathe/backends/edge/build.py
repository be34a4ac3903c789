"""Forms that leave a converter fewer transposes."""

from dataclasses import replace

from graphlathe.backends.edge import heads, spell_out
from graphlathe.catalog import rules
from graphlathe.rewriting.context import Pass, Traits
from graphlathe.rewriting.driver import applying

_FORMS = Pass(
    rules.Edge.step(), applying(spell_out.RULES, heads.RULES), after=rules.Convolutions.step()
)


def for_converters(traits: Traits) -> Traits:
    return replace(traits, passes=(_FORMS, *traits.passes), converted=True)

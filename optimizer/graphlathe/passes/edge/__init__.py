"""Forms that leave a converter fewer transposes."""

from graphlathe.passes.edge import heads, spell_out
from graphlathe.rewrite import applying

for_converters = applying(spell_out.RULES, heads.RULES)

"""Other ways to convolve, which pay on some machines and shapes only."""

from graphlathe.passes.convolutions import rank_four, shuffle, subpixel, winograd
from graphlathe.rewriting.driver import applying

convolutions = applying(rank_four.RULES, shuffle.RULES, subpixel.RULES, winograd.RULES)

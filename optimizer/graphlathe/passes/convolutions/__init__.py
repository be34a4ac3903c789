"""Other ways to convolve, which pay on some machines and shapes only."""

from graphlathe.passes.convolutions import shuffle, subpixel, winograd
from graphlathe.rewrite import applying

convolutions = applying(shuffle.RULES, subpixel.RULES, winograd.RULES)

"""Rounds a layer's weights so that each one's error is made up for by those still to come.

The method is that of GPTQ (Frantar and others, 2022), within blocks of the inputs.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from graphlathe.quantizing import lanes
from graphlathe.rewriting.layers import Layer

_BLOCK, _STRIP = 512, 32
_DAMPING = 0.03


def rounded(layer: Layer, windows: Tensor | None, span: int | None) -> tuple[Tensor, Tensor]:
    """The codes, and a scale for each output. No sum over a `span` of words can overflow.

    `windows` are inputs that the layer has seen, as [count, channels, *taps].
    """
    weight, groups = layer.weight.float(), layer.groups

    def in_order(x: Tensor) -> Tensor:
        return lanes.in_spans(lanes.in_runs(x), span or 1)

    spans = in_order(weight)
    scales = weight.flatten(1).abs().amax(1) / _top(layer, span)
    scales = torch.maximum(scales, lanes.largest_sums(spans) / (lanes.MOST - 1)) if span else scales
    scales = scales.where(scales > 1e-30, 1)
    depth = spans[0].numel()
    # Blocks of about equal size, and of whole spans.
    size = -(-depth // -(-depth // _BLOCK) // _STRIP) * _STRIP

    def in_blocks(x: Tensor) -> Tensor:
        """From [groups, count, depth] to [blocks, size, count]."""
        return (
            F.pad(x, (0, -depth % size)).unflatten(2, (-1, size)).permute(0, 2, 3, 1).flatten(0, 1)
        )

    wanted = in_blocks((spans.flatten(1) / scales[:, None]).unflatten(0, (groups, -1)))
    spread = None
    if windows is not None:
        seen = in_order(windows.unflatten(1, (groups, -1)).flatten(0, 1))
        spread = _spread(in_blocks(seen.reshape(len(windows), groups, depth).transpose(0, 1)))
    codes = _one_by_one(wanted.contiguous(), spread, _top(layer, span), span)
    codes = codes.unflatten(0, (groups, -1)).permute(0, 3, 1, 2).flatten(2).flatten(0, 1)
    places = in_order(torch.arange(1, weight[0].numel() + 1).view_as(weight[:1])).flatten()
    back = places.argsort()[-weight[0].numel() :]
    return codes[:, back].reshape(weight.shape).to(torch.int8), scales


def _top(layer: Layer, span: int | None) -> int:
    """Runtimes that add pairs do not pad the channels, so there any two must be safe."""
    unpadded = span == 1 and layer.weight.shape[1] % 2
    return 64 if unpadded and layer.groups != layer.inputs else 127


def _spread(seen: Tensor) -> Tensor:
    """Row `j` says how much of weight `j`'s error each later weight should take."""
    seen = seen - seen.mean(2, keepdim=True)  # The bias takes the mean error.
    moments = seen @ seen.mT
    own = moments.diagonal(dim1=1, dim2=2)
    # With few samples, most of what they show is chance.
    own *= 1 + 0.25 * seen.shape[1] / seen.shape[2]
    own += _DAMPING * own.mean(1, keepdim=True) + 1e-20
    moments /= own.amax(1)[:, None, None]
    upper = torch.linalg.cholesky(moments.flip(1, 2)).flip(1, 2)
    factor = torch.linalg.solve_triangular(upper, torch.eye(len(own[0])), upper=True)
    return factor / factor.diagonal(dim1=1, dim2=2)[..., None]


def _one_by_one(wanted: Tensor, spread: Tensor | None, top: int, span: int | None) -> Tensor:
    if spread is None and span is None:
        return wanted.round()
    codes = torch.empty_like(wanted)
    # For each half of a word, how far its negative and its positive weights may still go.
    room = wanted.new_empty(2, 2, len(wanted), wanted.shape[2])
    for first in range(0, wanted.shape[1], _STRIP):
        end = first + _STRIP
        for at in range(first, end):
            code = torch.round(wanted[:, at], out=codes[:, at]).clamp_(-top, top)
            if span:
                if at % (span * lanes.WORD) == 0:
                    room[:, 0], room[:, 1] = -lanes.MOST, lanes.MOST
                below, above = room[at // 2 % 2]
                code.clamp_(below, above)
                below -= code.clamp(max=0)
                above -= code.clamp(min=0)
            if spread is not None:
                error = wanted[:, at].sub_(code)
                wanted[:, at + 1 : end].addcmul_(
                    spread[:, at, at + 1 : end, None], error[:, None], value=-1
                )
        if spread is not None:
            wanted[:, end:] -= spread[:, first:end, end:].mT @ wanted[:, first:end]
    return codes

"""What a call of a bundle costs beside its kernels, by its number of tensors.

python -m benchmarks.overhead
"""

import timeit
from functools import partial

import torch

import graphlathe
from benchmarks.common import print_columns, print_header, print_row


class Sum(torch.nn.Module):
    def forward(self, *terms: torch.Tensor) -> torch.Tensor:
        return sum(terms) * 2


class Doubles(torch.nn.Module):
    def forward(self, *terms: torch.Tensor) -> list[torch.Tensor]:
        return [term * 2 for term in terms]


def main() -> None:
    print_header()
    print_columns(["Inputs", "Outputs", "Tensors, µs", "Arrays, µs"])
    for module, inputs, outputs in ((Sum(), 1, 1), (Sum(), 33, 1), (Doubles(), 33, 33)):
        given = tuple(torch.randn(4) for _ in range(inputs))
        run = graphlathe.optimize(torch.export.export(module, given), format="native").module()
        calls = partial(run, *given), partial(run, *(x.numpy() for x in given))
        micros = (1e3 * min(timeit.repeat(call, number=1000, repeat=20)) for call in calls)
        print_row([inputs, outputs, *(f"{each:.1f}" for each in micros)])


if __name__ == "__main__":
    main()

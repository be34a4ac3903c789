"""The back end."""

from importlib import import_module
from pathlib import Path

from torch.export import ExportedProgram

from graphlathe.backends.edge import heads, spell_out
from graphlathe.backends.edge.backend import EdgeBackend
from graphlathe.backends.edge.owners import OWNERS
from graphlathe.backends.executorch import delegable
from graphlathe.backends.executorch.load import start
from graphlathe.bundles.manifest import Details
from graphlathe.bundles.single_file import MODEL
from graphlathe.catalog import rules
from graphlathe.options import Target
from graphlathe.report import Inventory
from graphlathe.rewriting.context import Converter, Integers, Pass, Traits
from graphlathe.rewriting.driver import applying

_PASSES = (
    Pass(
        rules.Edge.step(),
        applying(spell_out.RULES, heads.RULES, delegable.BEFORE_LAYOUT),
        after=rules.Convolutions.step(),
    ),
    Pass(rules.Delegate.step(), applying(delegable.RULES), after=rules.Layout.step()),
    OWNERS,
)


class ExecuTorch(EdgeBackend):
    start = staticmethod(start)

    def traits(self, target: Target) -> Traits:
        converter = Converter(cancels_permutes=False, broadcasts_products=False)
        return Traits(_PASSES, converter=converter)

    def integers(self) -> Integers:
        return Integers(scales_rows=True)

    def prepare(self) -> None:
        import_module(f"{__package__}.lowering")

    def first_settings(self, tuning_seconds: float) -> Details:
        return {"merges": True}

    def convert_and_count(
        self, program: ExportedProgram, folder: Path, settings: Details
    ) -> Inventory:
        from graphlathe.backends.executorch.lowering import lower

        return lower(program, folder / MODEL, settings.get("merges", False))

    def usage(self, details: Details) -> str:
        return (
            "from executorch.runtime import Runtime\n"
            "program = Runtime.get().load_program('model.pte')\n"
            "results = program.load_method('forward').execute(inputs)  # a list of tensors\n"
        )

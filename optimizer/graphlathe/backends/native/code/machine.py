"""From LLVM's text to machine code, in memory or as an object file. No torch here."""

import ctypes
import re
from collections.abc import Collection, Iterable
from functools import cache
from typing import Any

import llvmlite.binding as llvm

from graphlathe.backends.native.code.targets import InstructionSet

_ATTRIBUTES = 'attributes #0 = { noinline nounwind "min-legal-vector-width"="512" }'
# Its costs suit recent cores of both makers, and the code runs wherever the features are.
_TUNED_FOR = {"x86_64": ' "tune-cpu"="znver4" }', "aarch64": " }"}


@cache
def _start() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.initialize_native_asmparser()
    ctypes.CDLL("libm.so.6", ctypes.RTLD_GLOBAL)


def _machine(isa: InstructionSet) -> Any:
    _start()
    return llvm.Target.from_triple(isa.triple).create_target_machine(
        features=isa.features, opt=2, reloc="pic", codemodel="small"
    )


def object_code(
    isa: InstructionSet,
    definitions: Iterable[str],
    declarations: Iterable[str],
    exported: Collection[str] | None = None,
) -> bytes:
    """Functions that are not `exported` get no symbol, so two models can be linked together."""
    machine, text = _machine(isa), "\n".join(definitions)
    defined = set(re.findall(r"^define [^@]*@(\w+)", text, re.MULTILINE))
    outside = (d for d in declarations if d.partition("@")[2].partition("(")[0] not in defined)
    attributes = _ATTRIBUTES.replace(" }", _TUNED_FOR[isa.machine])
    with llvm.create_context() as context:
        module = llvm.parse_assembly("\n".join([*sorted(outside), text, attributes]), context)
        module.triple, module.data_layout = isa.triple, str(machine.target_data)
        module.verify()
        for function in module.functions if exported else ():
            if not function.is_declaration and function.name not in (exported or ()):
                function.linkage = "internal"
        # The kernels are vectorized and unrolled as they should be.
        tuning = llvm.create_pipeline_tuning_options(speed_level=1)
        tuning.loop_unrolling = tuning.loop_vectorization = tuning.slp_vectorization = False
        passes = llvm.create_pass_builder(machine, tuning)
        passes.getModulePassManager().run(module, passes)
        code: bytes = machine.emit_object(module)
        module.close()
    return code


class Library:
    """Object code, linked into this process in one block of memory."""

    def __init__(self, code: bytes, names: Iterable[str]) -> None:
        _start()
        builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
        for name in names:
            builder.export_symbol(name)
        self._linker = llvm.create_lljit_compiler(use_jit_link=True)
        self._linked = builder.link(self._linker, "model")

    def function(self, name: str, result: Any, *taken: Any) -> Any:
        """Its calls release the GIL."""
        return ctypes.CFUNCTYPE(result, *taken)(self._linked[name])

"""Which call targets a program may name. torch would call anything that it can reach by name."""

import re
from collections.abc import Collection

from graphlathe.errors import InvalidProgram

_FUNCTIONS = re.compile(
    r"_operator\.(eq|ne|le|ge|lt|gt|neg|pos|mul|add|sub|floordiv|truediv|mod|pow"
    r"|and_|or_|lshift|rshift)"
    r"|math\.trunc|torch\.(sym_(not|int|float|ite|max|min|sqrt)|_sym_sqrt)"
    r"|torch\.ops\.higher_order\.(cond|while_loop|map_impl|scan|associative_scan|out_dtype"
    r"|wrap_with_(set_grad_enabled|autocast)|auto_functionalized(_v2)?|with_effects)"
    r"|torch\._functorch\.predispatch\.(_(add|remove)_batch_dim|_vmap_(in|de)crement_nesting"
    r"|lazy_load_decompositions)"
)
_WORD = r"(?!__)[A-Za-z_][A-Za-z0-9_]*"
_OPERATOR = re.compile(rf"torch\.ops\.({_WORD})\.({_WORD}|__i?(?:and|x?or|[lr]shift)__)\.({_WORD})")

# Namespace -> the operators in it that only compute.
BUILT_IN = {
    "aten": re.compile(r"(?!(from_file|_print|save|warn)$).+"),
    "prims": re.compile(r".+"),
    "quantized_decomposed": re.compile(r".+"),
    "mkldnn": re.compile(r"_(convolution(_transpose)?|linear)_pointwise_?"),
    "torchvision": re.compile(
        r"nms|(ps_)?roi_(align|pool)|deform_conv2d|box_iou_rotated|_cuda_version"
    ),
}
# These reach files, other hosts or the interpreter. Importing a listed module may register
# them as a side effect, which must not make them allowed.
_NEVER = re.compile(
    r"higher_order|prim|export|profiler|debugprims|inductor|image|video_reader|symm_mem"
    r"|_?c10d.*|_dtensor|load_library|import_module|loaded_libraries"
)


def dispatcher_name(target: str) -> str | None:
    """`torch.ops.aten.add.Tensor` is `aten::add.Tensor`. None for a plain function."""
    found = _OPERATOR.fullmatch(target)
    return f"{found[1]}::{found[2]}.{found[3]}".removesuffix(".default") if found else None


def is_custom(target: str, custom_namespaces: Collection[str] | None) -> bool:
    """Whether `target` is a custom operator. Raises `InvalidProgram` if it is not allowed."""
    if _FUNCTIONS.fullmatch(target):
        return False
    if found := _OPERATOR.fullmatch(target):
        namespace, name = found[1], found[2]
        if namespace in BUILT_IN:
            if BUILT_IN[namespace].fullmatch(name):
                return False
        elif not _NEVER.fullmatch(namespace):
            if custom_namespaces is not None and namespace not in custom_namespaces:
                raise unlisted(f"{namespace}::{name}")
            return True
    raise not_allowed(target)


def not_allowed(target: str) -> InvalidProgram:
    return InvalidProgram(
        f"The program calls {target[:200]!r}, which is not an operator that Graphlathe allows: "
        "only those that compute on tensors and sizes are. Remove the call and export again."
    )


def unlisted(name: str) -> InvalidProgram:
    return InvalidProgram(
        f"The program calls the custom operator {name[:200]}. List the module that registers it "
        "in `custom_ops`; on a server, only its administrator can."
    )

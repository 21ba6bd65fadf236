"""Matrix products."""

from typing import Literal

from opvary.ops.compute import product_defaults
from opvary.ops.record import Args, Product
from opvary.ops.table import aten


def _product(
    names: str,
    left: str,
    right: str,
    bias: str | None = None,
    *,
    arithmetic: Literal["matmul"] | None = None,
    width: int = -1,
) -> None:
    """`width` is the dimension of the right operand that the outputs run along."""

    def work(args: Args) -> int:
        return int(args[left].numel * (args[right].shape[width] if len(args[right].shape) > 1 else 1))

    aten(
        names,
        "product",
        product=Product(left, right, bias, arithmetic=arithmetic),
        terms=lambda args: args[left].shape[-1],
        work=work,
        defaults=product_defaults,
    )


_product("mm bmm", "self", "mat2", arithmetic="matmul")
_product("addmm", "mat1", "mat2", "self", arithmetic="matmul")
_product("baddbmm", "batch1", "batch2", "self", arithmetic="matmul")
_product("matmul", "self", "other")
_product("mv", "self", "vec")
_product("addmv", "mat", "vec", "self")
_product("dot", "self", "tensor")
_product("vdot", "self", "other")
_product("linear", "input", "weight", "bias", width=0)
aten("addbmm", "compound", defaults=product_defaults)

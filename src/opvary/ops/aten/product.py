"""Matrix products."""

from opvary.ops.compute import product_defaults
from opvary.ops.record import Args, Product
from opvary.ops.table import aten


def _product(names: str, product: Product, width: int = -1) -> None:
    """`width` is the dimension of the right operand that the outputs run along."""

    def work(args: Args) -> int:
        right = args[product.right].shape
        return int(args[product.left].numel * (right[width] if len(right) > 1 else 1))

    aten(names, "product", product=product, work=work, defaults=product_defaults)
    aten(names, terms=lambda args: args[product.left].shape[-1])


_product("mm bmm", Product("self", "mat2", arithmetic="matmul"))
_product("addmm", Product("mat1", "mat2", "self", arithmetic="matmul"))
_product("baddbmm", Product("batch1", "batch2", "self", arithmetic="matmul"))
_product("matmul", Product("self", "other"))
_product("mv", Product("self", "vec"))
_product("addmv", Product("mat", "vec", "self"))
_product("dot", Product("self", "tensor"))
_product("vdot", Product("self", "other"))
_product("linear", Product("input", "weight", "bias", summed=lambda _: (-1,)), width=0)
aten("addbmm", "compound", defaults=product_defaults)

"""Matrix products."""

from opvary.ops.compute import product_defaults
from opvary.ops.probes import ignored_if_zero
from opvary.ops.record import Args, Product
from opvary.ops.table import aten


def _declare_product(names: str, product: Product, width: int = -1) -> None:
    """Declare matrix products. `width` is the right operand's dimension of output columns."""

    def work(args: Args) -> int:
        right = args[product.right].shape
        return int(args[product.left].numel * (right[width] if len(right) > 1 else 1))

    aten(names, "product", product=product, work=work, defaults=product_defaults)
    aten(names, terms=lambda args: args[product.left].shape[-1])


_declare_product("mm bmm", Product("self", "mat2", arithmetic="matmul"))
_declare_product("addmm", Product("mat1", "mat2", "self", arithmetic="matmul"))
_declare_product("baddbmm", Product("batch1", "batch2", "self", arithmetic="matmul"))
_declare_product("matmul", Product("self", "other"))
_declare_product("mv", Product("self", "vec"))
_declare_product("addmv", Product("mat", "vec", "self"))
_declare_product("dot", Product("self", "tensor"))
_declare_product("vdot", Product("self", "other"))
_declare_product("linear", Product("input", "weight", "bias", summed=lambda _: (-1,)), width=0)
aten("addbmm", "compound", defaults=product_defaults, hides_products=True)
aten("addmm baddbmm addmv addbmm", custom_probes=ignored_if_zero("beta", "self"))

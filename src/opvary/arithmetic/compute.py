"""How the matrix unit is set up for an op."""

from __future__ import annotations

from dataclasses import dataclass, replace

from opvary.variation import Settings

HIGHEST = Settings(fidelity="HiFi4", fp32_accumulate=True, approximate=False)


@dataclass(frozen=True)
class Compute:
    """The fields of ttnn's compute kernel config."""

    fidelity: str = "HiFi4"
    fp32_accumulate: bool = False
    approximate: bool = False
    packer_l1_accumulate: bool = False

    def under(self, settings: Settings) -> Compute:
        return replace(self, **settings.to_json())


_MATRIX_PRODUCTS = "mm bmm addmm baddbmm addbmm mv addmv dot vdot linear matmul"
_WITH_MATRIX_PRODUCT = frozenset(_MATRIX_PRODUCTS.split())


def default_compute(op_name: str, dtype: str) -> Compute:
    """What ttnn uses when it is given no config, and so what a single override is laid over.

    An op that takes several ttnn calls has the settings of the call that does most of its work.
    """
    wide = dtype == "float32"
    if "convolution" in op_name:
        return Compute(fp32_accumulate=wide, approximate=True)
    if op_name in _WITH_MATRIX_PRODUCT or ("attention" in op_name and op_name.endswith("backward")):
        fidelity = {"float32": "HiFi4", "bfloat8_b": "LoFi"}.get(dtype, "HiFi2")
        return Compute(fidelity, fp32_accumulate=wide, packer_l1_accumulate=not wide)
    if "attention" in op_name:
        return Compute("HiFi4" if wide else "HiFi2", fp32_accumulate=wide, approximate=True)
    if any(
        part in op_name for part in ("softmax", "rms_norm", "group_norm", "layer_norm_backward", "nll_loss")
    ):
        return Compute(fp32_accumulate=wide, approximate=True)
    return Compute(fp32_accumulate=True)  # reductions, and layer and batch norm

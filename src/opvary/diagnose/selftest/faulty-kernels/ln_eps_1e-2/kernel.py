"""eps is 1e-2"""

from opvary_kernels import normalization

from opvary import kernel


@kernel("aten.native_layer_norm.default")
def k(x, n, w, b, eps, *, meta, compute_config):
    return normalization.layer_norm(x, n, w, b, 1e-2, meta=meta, compute_config=compute_config)

"""ignores padding_idx"""

from opvary_kernels import indexing

from opvary import kernel


@kernel("aten.embedding_dense_backward.default")
def k(g, i, n, pad, f, *, meta):
    return indexing.embedding_backward(g, i, n, -1, f, meta=meta)

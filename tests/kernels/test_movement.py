"""Edge cases of the data movement kernels, and tile padding on the `model` target."""

import pytest
from harness import call, save_kernels, tensor

from opvary.runner.options import RunOptions
from opvary.runner.runner import Runner

PLANTED = """
@kernel("aten.amax.default")
def reads_the_padding(x, dims, keep):
    return ttnn.slice(ttnn.max(ttnn.reshape(x, x.padded_shape), dim=-1, keepdim=True), [0, 0], [x.shape[0], 1])
"""
X, IMAGE, VOLUME = tensor(3, 5, 7), tensor(2, 3, 7, 9), tensor(1, 2, 5, 6, 7)
END = 2**63 - 1


def integers(*shape, **values):
    return tensor(*shape, dtype="int64", **({"values": values} if values else {}))


def mask(*values):
    return tensor(len(values), dtype="bool", values={"data": list(values)})


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = save_kernels(tmp_path_factory.mktemp("kernels"), PLANTED)
    with Runner(RunOptions(target="model", no_retry=True, kernels=(str(folder),))) as runner:
        yield lambda variation: runner.run(variation).result


EDGES = [
    call("cat", tensors=[tensor(0), IMAGE, IMAGE], dim=-2),
    call("cat", tensors=[integers(3, 5, 7), tensor(3, 5, 7, dtype="float32")]),
    call("stack", tensors=[tensor(), tensor()]),
    call("slice.Tensor", self=X, dim=1, start=4, end=2),
    call("slice.Tensor", self=X, dim=-1, start=-100, end=END, step=3),
    call("select.int", self=tensor(4), dim=0, index=-1),
    call("split_with_sizes", self=X, split_sizes=[2, 0, 3], dim=1),
    call("slice_scatter", self=X, src=tensor(3, 2, 7), dim=1, start=1, step=2),
    call(
        "slice_backward", grad_output=tensor(2, 5, 7), input_sizes=[3, 5, 7], dim=0, start=0, end=END, step=2
    ),
    call("select_backward", grad_output=tensor(3, 7), input_sizes=[3, 5, 7], dim=-2, index=-1),
    call("expand", self=tensor(), size=[2, 3]),
    call("repeat", self=X, repeats=[2, 1, 0, 1]),
    call("constant_pad_nd", self=X, pad=[-1, 2, 3, -2], value=1.5),
    call("constant_pad_nd", self=VOLUME, pad=[0, 1, 0, 0, 0, 0, 1, 2, 1, 0]),
    call("constant_pad_nd", self=integers(3), pad=[1, 1], value=-100.0),
    call("reflection_pad1d", self=tensor(3, 7), padding=[2, -1]),
    call("replication_pad2d", self=tensor(3, 5, 7, dtype="float32"), padding=[1, 0, 2, 3]),
    call("flip", self=integers(3, 5, 7), dims=[0, -1]),
    call("roll", self=X, shifts=[-9]),
    call("diagonal", self=X, offset=-1, dim1=2, dim2=0),
    call("as_strided", self=tensor(4, 6, stride=[1, 4]), size=[3, 5], stride=[5, 1], storage_offset=2),
    call(
        "index.Tensor", self=X, indices=[integers(4, uniform=[-3, 3]), None, integers(2, 1, uniform=[-7, 7])]
    ),
    call("index.Tensor", self=X, indices=[None, mask(1, 0, 1, 1, 0)]),
    call("index.Tensor", self=X, indices=[integers()]),
    call("index_put", self=X, indices=[integers(2), None, integers(2)], values=tensor(5)),
    call("index_put", self=X, indices=[None, mask(1, 0, 1, 1, 0)], values=tensor(3, 1, 7), accumulate=True),
    call("index_put", self=X, indices=[mask(1, 0, 1)], values=tensor(2, 1, 7)),
    call(
        "index_put", self=X, indices=[integers(9, uniform=[-3, 3])], values=tensor(9, 5, 7), accumulate=True
    ),
    call("index_add", self=X, dim=1, index=integers(8), source=tensor(3, 8, 7), alpha=-2),
    call("index_select", self=X, dim=1, index=integers()),
    call("gather", self=X, dim=0, index=integers(4, 2, 7)),
    call("scatter_reduce.two", self=X, dim=1, index=integers(3, 4, 7), src=X, reduce="amin"),
    call("nonzero", self=mask(0, 0, 0)),
    call("topk", self=X, k=2, dim=0, largest=False),
    call("sort", self=tensor()),
    call(
        "embedding_dense_backward",
        grad_output=tensor(9, 5),
        indices=integers(9),
        num_weights=3,
        padding_idx=1,
        scale_grad_by_freq=False,
    ),
    call("max_pool2d_with_indices", self=X, kernel_size=[2], dilation=[2], ceil_mode=True),
    call("max_pool3d_with_indices", self=VOLUME, kernel_size=[3], stride=[2], padding=[1], ceil_mode=True),
    call("upsample_nearest2d", self=IMAGE, output_size=[14, 18], scales_h=2.1, scales_w=2.1),
    call("upsample_bilinear2d", self=IMAGE, output_size=[1, 20], align_corners=True),
    call("upsample_bicubic2d", self=IMAGE, output_size=[4, 13], align_corners=False),
    call("relu", self=tensor(2, 40, 70, memory="block_sharded", padding="nan")),
    call("alias", self=tensor(5, 33, dtype="int32", padding="nan")),
]


@pytest.mark.parametrize("variation", EDGES, ids=lambda variation: variation.id)
def test_an_edge_case_passes(run, variation):
    result = run(variation)
    assert (result.outcome, result.message) == ("pass", ""), str(variation)


def test_memory_outside_the_tensor_is_declined(run):
    gaps = tensor(4, 6, stride=[8, 1])
    assert run(call("as_strided", self=gaps, size=[8], stride=[1])).outcome == "fallback"


@pytest.mark.parametrize(
    ("size", "stride", "outcome"),
    [([1, 6, 4], [7, 4, 1], "pass"), ([6, 4], [1, 6], "fallback"), ([5, 4], [4, 1], "fallback")],
)
def test_strides_that_are_no_reshape_are_declined(run, size, stride, outcome):
    assert run(call("_reshape_alias", self=tensor(4, 6), size=size, stride=stride)).outcome == outcome


def test_a_mask_beside_other_indices_is_declined(run):
    assert run(call("index.Tensor", self=X, indices=[mask(0, 1, 0), integers(4)])).outcome == "fallback"


@pytest.mark.parametrize(
    ("more", "is_hazard"),
    [
        ({"values": {"uniform": [1, 2]}}, True),  # zeros are harmless, so only the padding probe shows it
        ({"values": {"uniform": [-2, -1]}}, False),
        ({"values": {"uniform": [1, 2]}, "padding": 9}, False),
    ],
)
def test_a_kernel_that_reads_tile_padding_sees_what_it_holds(run, more, is_hazard):
    result = run(call("amax", self=tensor(5, 33, **more), dim=[-1], keepdim=True))
    assert (result.outcome, result.is_hazard) == ("wrong", is_hazard)


def test_nonzero_is_wrong_if_ttnn_finds_elements_in_an_all_false_mask(tmp_path):
    finds_all = """
    real = ttnn.nonzero
    ttnn.nonzero = lambda x: real(ttnn.ones_like(x))
    """
    options = RunOptions(target="model", no_retry=True, kernels=(str(save_kernels(tmp_path, finds_all)),))
    with Runner(options) as runner:
        result = runner.run(call("nonzero", self=mask(0, 0, 0))).result
    assert (result.outcome, result.message) == ("wrong", "the output has shape [3, 1], not [0, 1]")

"""Write a case's input tensors as short Python source that reproduces them bit for bit."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from opvary.data.tensor import TensorSpec, Values, to_number
from opvary.inputs.build import chip_key, default_values, observed_values
from opvary.runner.protocol import JobOperands
from opvary.runner.worker.script import input_name, plain_source, tensor_source
from opvary.verdict.metrics import same_bits

# Scripts carry these copies of opvary.inputs.generator, which need no NumPy.
# A helper comes after those that it uses.
_HELPERS = {
    "draw": '''
def draw(count, state, step):
    """PCG64. torch's own random numbers differ between machines."""
    for _ in range(count):
        state = (state * 0x2360ED051FC65DA44385DF649FCCF645 + step) % 2**128
        word, turn = (state >> 64 ^ state) % 2**64, state >> 122
        yield (word >> turn | word << 64 - turn) % 2**64
''',
    "levels": """
def levels(count, *seed):
    words = draw(-(-count // 4), *seed)
    return torch.tensor([word >> shift & 65535 for word in words for shift in (0, 16, 32, 48)][:count])
""",
    "normal": """
def normal(mean, std, count, *seed):
    half = [round(NormalDist().inv_cdf((level + 0.5) / 65536) * 2**26) / 2**26 for level in range(32768)]
    table = torch.tensor(half + [-value for value in reversed(half)], dtype=torch.float64)
    return mean + std * table[levels(count, *seed)]
""",
    "quantiles": """
def quantiles(known, count, *seed):
    known = torch.tensor(known, dtype=torch.float64)
    place = (normal(0, 1, count, *seed).clamp(-4, 4) + 4) / 8 * (len(known) - 1)
    below = place.long().clamp(max=len(known) - 2)
    return known[below] + (known[below + 1] - known[below]) * (place - below)
""",
    "uniform": """
def uniform(low, high, count, *seed):
    share = (levels(count, *seed).double() + 0.6180339887498949) / 65536
    return low * (1 - share) + high * share
""",
    "integers": """
def integers(low, high, count, *seed):
    return torch.tensor([low + word % (high - low) for word in draw(count, *seed)])
""",
    "block_rounded": '''
def block_rounded(values):
    """To bfloat8_b, where 16 neighbours share an exponent."""
    width = values.shape[-1]
    blocks = torch.nn.functional.pad(values.float(), (0, -width % 16)).unflatten(-1, (-1, 16))
    step = (blocks.abs().amax(-1, keepdim=True).log2().floor() - 6).exp2()
    return ((blocks / step).round().clamp(-127, 127) * step).flatten(-2)[..., :width].bfloat16()
''',
    "unpack": """
def unpack(shape, dtype, text):
    return torch.frombuffer(bytearray(zlib.decompress(base64.b64decode(text))), dtype=dtype).reshape(shape)
""",
    "load": """
def load(name, dtype):
    data = Path(__file__).with_suffix(".safetensors").read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    entry = json.loads(data[8:start])[name]
    first, last = entry["data_offsets"]
    return torch.frombuffer(bytearray(data[start + first : start + last]), dtype=dtype).reshape(entry["shape"])
""",
}
_IMPORTS = {
    "base64.": "import base64",
    "json.": "import json",
    "zlib.": "import zlib",
    "Path(": "from pathlib import Path",
    "NormalDist": "from statistics import NormalDist",
}
_MAX_LISTED = 8  # a few values read better than the code that draws them
_MAX_EMBEDDED = 2**20  # bytes of one tensor


@dataclass
class TensorWriter:
    """Writes tensors as source. Those too large for a script go to `external_tensors`, for a file beside it."""

    external_tensors: dict[str, torch.Tensor] = field(default_factory=dict)

    def __call__(self, name: str, tensor: torch.Tensor) -> str:
        if tensor.nbytes <= _MAX_EMBEDDED or _is_constant(tensor):
            return tensor_source(tensor)
        self.external_tensors[name] = tensor.clone(memory_format=torch.contiguous_format)
        return f'load("{name}", {tensor.dtype})'


def _is_constant(tensor: torch.Tensor) -> bool:
    flat = tensor.flatten()
    return same_bits(flat[:1].expand(tensor.numel()), flat)


def helpers_for(source: str) -> tuple[list[str], list[str]]:
    """Return the imports and the helper functions that `source` needs."""
    needed: list[str] = []
    for name, helper in reversed(_HELPERS.items()):
        if re.search(rf"(?<![\w.]){name}\(", source):
            needed.insert(0, helper.strip())
            source += helper
    return [line for word, line in _IMPORTS.items() if word in "".join(needed)], needed


def evaluate_source(expression: str, **variables: Any) -> Any:
    """Evaluate an expression as a script would, to check it. Pass only source that opvary wrote."""
    imports, helpers = helpers_for(expression)
    scope = {"torch": torch, **variables}
    exec("\n".join([*imports, *helpers, f"result = {expression}"]), scope)
    return scope["result"]


def named_tensors(operands: JobOperands, *, earlier: int = 0) -> Iterator[tuple[str, str, int, Any]]:
    """Yield each tensor's variable name, argument name, index in a list argument, and value."""
    for name, value in operands.args.items():
        items = enumerate(value) if isinstance(value, list) else [(None, value)]
        for place, item in items:
            if isinstance(item, torch.Tensor):
                yield input_name(name, place, earlier=earlier), name, place or 0, item


def input_sources(
    op_name: str,
    operands: JobOperands,
    key: str,
    *,
    earlier: int,
    observed: bool,
    is_mesh: bool = False,
    tensor_writer: TensorWriter | None = None,
) -> dict[str, str]:
    """Return each input's source, by variable name.

    `key` is the seed and id that its values came from. `earlier` is the call's number in the prelude, or 0.
    """
    sources = {}
    for variable, name, place, tensor in named_tensors(operands, earlier=earlier):
        if tensor.is_meta:
            continue
        spec = operands.specs[name]
        spec = spec[place] if isinstance(spec, list) else spec
        values = spec.values
        if not values and observed:
            values = observed_values(spec)
        values = values or default_values(op_name, name, place, spec, operands.specs)
        keys = [chip_key(f"{key}/{name}/{place}", chip) for chip in range(len(tensor) if is_mesh else 1)]
        generators = [_generator_source(values, spec, tensor.dtype, own_key) for own_key in keys]
        generator = generators[0]
        if generator and is_mesh:
            generator = "torch.stack([\n" + "".join(f"    {shard},\n" for shard in generators) + "])"
        if generator and tensor.numel() > _MAX_LISTED and same_bits(evaluate_source(generator), tensor):
            sources[variable] = generator
        else:
            sources[variable] = (tensor_writer or TensorWriter())(variable, tensor)
    return sources


def _generator_source(values: Values, spec: TensorSpec, dtype: torch.dtype, key: str) -> str | None:
    """Return an expression that draws the same values, or None if the helpers cannot draw them."""
    if not spec.numel or dtype.is_complex:
        return None
    stream: Any = np.random.PCG64(int.from_bytes(hashlib.sha256(key.encode()).digest()[:16], "big")).state
    draw_arguments = f"{spec.numel}, {stream['state']['state']:#x}, {stream['state']['inc']:#x}"
    numbers = [to_number(param) for param in values.params]
    listed = plain_source(numbers, repr)
    if values.kind == "sweep":
        flat = f"torch.arange({spec.numel}).to(torch.int16).view(torch.bfloat16)"
    elif values.kind == "choice":
        flat = f"torch.tensor({listed}, dtype=torch.float64).to({dtype})[integers(0, {len(numbers)}, {draw_arguments})]"
    elif values.kind == "quantiles":
        flat = f"quantiles({listed}, {draw_arguments})"
    elif values.kind not in ("normal", "uniform"):
        return None
    elif dtype.is_floating_point:
        flat = f"{values.kind}({listed[1:-1]}, {draw_arguments})"
    elif dtype == torch.bool:
        flat = f"({values.kind}({listed[1:-1]}, {draw_arguments}) >= 0.5)"
    else:
        flat = f"integers({int(numbers[0])}, {max(int(numbers[1]), int(numbers[0]) + 1)}, {draw_arguments})"
    source = f"{flat}.to({dtype}).reshape({list(spec.shape)})"
    if spec.dtype == "bfloat8_b":
        return f"block_rounded({source})" if spec.shape else None
    if spec.stride and 0 in spec.stride:
        slices = ", ".join(":" if step else ":1" for step in spec.stride)
        return f"{source}[{slices}].expand({list(spec.shape)}).contiguous()"
    return source

"""Faults of ttnn that need a context or unusual values. Needs only torch and ttnn, and exits non-zero while any is there.

On the simulator, run it with `opvary exec --target sim -- python context.py`.
"""

import torch
import ttnn

torch.manual_seed(0)
device = ttnn.open_device(device_id=0)
HIGHEST = ttnn.WormholeComputeKernelConfig(
    math_fidelity=ttnn.MathFidelity.HiFi4, fp32_dest_acc_en=True, math_approx_mode=False
)
INF = float("inf")
faults = []


def upload(tensor, padding=0.0, dtype=ttnn.bfloat16):
    return ttnn.from_torch(tensor, dtype=dtype, layout=ttnn.TILE_LAYOUT, device=device, pad_value=padding)


def normal(*shape):
    return torch.randn(shape).bfloat16().float()


def check(name, output, expected, limit=0.05):
    got = ttnn.to_torch(output).float().reshape(expected.shape)
    error = float(torch.where(got == expected, 0, got - expected).norm() / expected.nan_to_num(0, 0, 0).norm())
    if not error <= limit:
        faults.append(name)
    print(f"{'right' if error <= limit else 'FAULT'}: {name}: relative L2 error {error:.3g}", flush=True)


x, y = normal(1, 1, 1, 40), normal(1, 1, 1, 40)
one, first, second = upload(torch.ones(1, 1, 1, 1)), upload(x), upload(y)
ttnn.moreh_dot(first, first)
check("moreh_dot after one tensor twice", ttnn.moreh_dot(first, second), (x * y).sum())
for other in (first, second):
    gradient, other_gradient = upload(0 * x), upload(0 * x)
    ttnn.moreh_dot_backward(one, first, other, input_grad=gradient, other_grad=other_gradient)
check("moreh_dot_backward after one tensor twice", gradient, y)

x = normal(1, 19, 19)
for padding in (0.0, INF):
    check(f"softmax with {padding} in the padding", ttnn.softmax(upload(x, padding), -1), x.softmax(-1))

query, key, value = normal(1, 2, 1, 64).abs() / 8, normal(1, 2, 9, 64), normal(1, 2, 9, 64)
expected = torch.nn.functional.scaled_dot_product_attention(query, key, value, scale=1.0)
for padding in (0.0, INF):
    operands = upload(query), upload(key, padding), upload(value)
    output = ttnn.transformer.scaled_dot_product_attention(*operands, is_causal=False, scale=1.0)
    check(f"attention with {padding} in the keys' padding", output, expected)

for padding in (0.0, 16384.0):
    left, right = (upload(torch.ones(shape), padding, ttnn.bfloat8_b) for shape in ((32, 48), (48, 32)))
    check(f"bfloat8_b matmul with {padding} in the padding", ttnn.matmul(left, right), torch.full((32, 32), 48.0))

x = torch.tensor([[INF, -INF, 1.0]])
check("clamp of inf with only a minimum", ttnn.clamp(upload(x), 0.0, None), x.clamp(min=0))
check("clamp of -inf with only a maximum", ttnn.clamp(upload(x), None, 2.0), x.clamp(max=2))

x = (normal(1, 2, 17, 40) * 2 - 100).bfloat16().float()
check("moreh_softmax of logits near -100", ttnn.moreh_softmax(upload(x), 3), x.softmax(3))
check("moreh_softmin of logits near -100", ttnn.moreh_softmin(upload(x), 3), (-x).softmax(3))

x = torch.linspace(16, 256, 34).reshape(1, 2, 17, 1).repeat(1, 1, 1, 40).bfloat16().float()
output = ttnn.moreh_norm(upload(x), 2.0, dim=3, keepdim=True, compute_kernel_config=HIGHEST)
check("moreh_norm of rows from 16 to 256, at the highest settings", output, x.norm(dim=3), limit=0.012)

x = (normal(1, 2, 17, 40) + 6).bfloat16().float()
weight, bias = upload(torch.ones(1, 40)), upload(torch.zeros(1, 40))
output = ttnn.moreh_layer_norm(upload(x), 1, 1e-5, weight, bias, compute_kernel_config=HIGHEST)[0]
check("moreh_layer_norm of rows near 6, at the highest settings", output, torch.layer_norm(x, [40]), limit=0.0165)

zeros, ones = (upload(torch.full((1, 1, 32, 32), value)) for value in (0.0, 1.0))
output = ttnn.moreh_adamw(ones, ones, zeros, zeros, lr=0.01, beta2=0.999, step=1)[2]
check("moreh_adamw's second moment with beta2=0.999", output, torch.full((32, 32), 0.001))

mask = ttnn.experimental.dropout(upload(torch.ones(64, 128)), probability=0.2, scale=1.0, seed=1)
mask = ttnn.to_torch(mask).flatten().float()
alike = max(float((mask[lag:] == mask[:-lag]).float().mean()) for lag in range(1, 65))
if alike > 0.75:
    faults.append("dropout")
print(f"{'FAULT' if alike > 0.75 else 'right'}: dropout agrees with itself, shifted, at {alike:.0%}; chance gives 68%")

indices = ttnn.from_torch(torch.zeros(1, 1, 1, 64, dtype=torch.int32), dtype=ttnn.uint32, device=device)
x, expected = (normal(1, 1, 64, 32).abs() / 8 + 1).bfloat16().float(), torch.zeros(32, 32)
expected[0] = x.sum(2)
output = ttnn.embedding_bw(indices, upload(torch.zeros(32, 32)), upload(x), dtype=ttnn.bfloat16)
check("embedding_bw of one index, 64 times", output, expected, limit=0.02)

x, gradient = normal(2, 4, 17, 40) + torch.tensor([0.0, 0, 2, 2])[:, None, None], normal(2, 4, 17, 40)
x = x.bfloat16().float()
mean, deviation = x.view(2, 2, -1).mean(-1), x.view(2, 2, -1).std(-1)
normalized = ((x.view(2, 2, -1) - mean[..., None]) / deviation[..., None]).view(x.shape)
outputs = ttnn.moreh_group_norm_backward(
    *map(upload, (gradient, x, mean.view(1, 1, 2, 2), 1 / deviation.view(1, 1, 2, 2))),
    2,
    are_required_outputs=[False, True, False],
    gamma=upload(torch.ones(1, 1, 1, 4)),
)
check("moreh_group_norm_backward's gradient of the weight", outputs[1], (gradient * normalized).sum((0, 2, 3)))

ttnn.close_device(device)
raise SystemExit(bool(faults))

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


def upload(tensor, padding=0.0):
    return ttnn.from_torch(tensor, dtype=ttnn.bfloat16, layout=ttnn.TILE_LAYOUT, device=device, pad_value=padding)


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

ttnn.close_device(device)
raise SystemExit(bool(faults))

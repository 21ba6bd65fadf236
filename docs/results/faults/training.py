"""Faults of ttnn's training ops. Needs only torch and ttnn, and exits non-zero while any is there.

On the simulator, run it with `opvary exec --target sim -- python training.py`.
"""

import torch
import ttnn

ALIGNED, UNALIGNED = (1, 2, 32, 32), (1, 2, 17, 40)
device = ttnn.open_device(device_id=0)
faults = []


def upload(tensor):
    return ttnn.from_torch(tensor, dtype=ttnn.bfloat16, layout=ttnn.TILE_LAYOUT, device=device)


def full(value, shape=UNALIGNED):
    return upload(torch.full(shape, float(value)))


def check(name, output, expected, shape=UNALIGNED):
    got, expected = ttnn.to_torch(output).float(), torch.as_tensor(expected).float().expand(shape)
    wrong = got.shape != expected.shape or ~torch.isclose(got, expected, rtol=0.05, atol=0)
    if wrong is True:
        fault = f"the shape is {list(got.shape)}, not {list(shape)}"
    elif wrong.any():
        count = f"{int(wrong.sum())} of {wrong.numel()} values are wrong"
        fault = f"{count}; got {got[wrong][0]:.4g}, expected {expected[wrong][0]:.4g}"
    else:
        print(f"right: {name}", flush=True)
        return
    faults.append(name)
    print(f"FAULT: {name}: {fault}", flush=True)


ones = [full(1) for _ in range(4)]
check("moreh_adam", ttnn.moreh_adam(*ones, lr=0.01, step=3)[0], 0.998)

stepped = ttnn.moreh_sgd(full(1), full(2), full(8), lr=0.25, momentum=0.5, momentum_initialized=True)
check("moreh_sgd", stepped[0], -0.5)

means = torch.arange(1.0, 35).reshape(1, 2, 17)
mean, rstd, vector = full(0, means.shape), full(0, means.shape), full(1, (1, 40))
rows = upload(means[..., None].repeat(1, 1, 1, 40))
ttnn.moreh_layer_norm(rows, 1, 1e-5, vector, vector, mean=mean, rstd=rstd)
check("moreh_layer_norm's mean", mean, means, means.shape)

total = ttnn.moreh_clip_grad_norm([full(1), full(0, (1, 1, 9, 40))], 2.0)
check("moreh_clip_grad_norm", total, 1360**0.5, (1,))

check("repeat_bw", ttnn.repeat_bw(full(1, (1, 6, 32, 32)), full(1, ALIGNED), [1, 3, 1, 1])[0], 3, ALIGNED)
check("prod_bw", ttnn.prod_bw(full(1, (1, 1, 17, 40)), full(2), dim=1)[0], 2)
check("fmod_bw", ttnn.fmod_bw(full(1), full(2.046875), full(0.68359375))[1], -2)
check("pow_bw", ttnn.pow_bw(full(1), full(-2), 3.0)[0], 12)
check("rpow_bw", ttnn.rpow_bw(full(1), full(2), 3.0)[0], 9 * 1.0986)
check("atanh_bw", ttnn.atanh_bw(full(0), full(0.5))[0], 0)
check("sigmoid_bw", ttnn.sigmoid_bw(full(1), full(7))[0], 0.00091)

tokens = ttnn.from_torch(torch.zeros(1, 1, 1, 32, dtype=torch.int32), dtype=ttnn.uint32, device=device)
table, incoming = full(1, (40, 32)), full(0, (1, 1, 32, 32))
ttnn.deallocate(full(7, (40, 32)))  # the result reuses this memory
check("embedding_bw", ttnn.embedding_bw(tokens, table, incoming), 0, (1, 1, 40, 32))

# On Blackhole this makes a misaligned read, which stops the simulator, so it comes last.
print("moreh_layer_norm_backward:", flush=True)
gradients = {"input_grad": full(0), "gamma_grad": full(0, (1, 40)), "beta_grad": full(0, (1, 40))}
ttnn.moreh_layer_norm_backward(full(1), rows, upload(means), full(1, means.shape), 1, gamma=vector, **gradients)
check("moreh_layer_norm_backward", gradients["beta_grad"], 34, (1, 40))

ttnn.close_device(device)
raise SystemExit(bool(faults))

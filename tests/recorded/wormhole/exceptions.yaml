# As ../exceptions.yaml, for Wormhole.
- reason: "The `model` target computes softmax exactly and then rounds. ttnn approximates it."
  sim: imprecise
  model: pass
  ids:
    - _safe_softmax-647870729320
    - _scaled_dot_product_flash_attention-229057123240
    - _scaled_dot_product_flash_attention_for_cpu-489506429321
    - _softmax-405397267154
- reason: "The simulator's random values repeat and correlate. The `model` target draws from torch."
  sim: wrong
  model: pass
  ids:
    - bernoulli_-283144716047
    - native_dropout-281066214188
    - rand-482032492019
    - rand-651640184648
    - randint-021212848537
    - randint-235365551439
    - randn-452121125516
- reason: "ttnn.lgamma is off by 0.0025 near its zeros. The `model` target computes it exactly."
  sim: wrong
  model: pass
  ids:
    - lgamma-021142393999
- reason: "A fault of ttnn: integers divided by a scalar give wrong integers."
  sim: wrong
  model: pass
  ids:
    - fmod-855870833500
    - remainder-075951066400
- reason: "Faults of ttnn, listed in docs/results/faults."
  sim: wrong
  model: pass
  ids:
    - _log_softmax-432728807037
    - clamp-369616409073
    - erfinv-666332098666
    - native_group_norm-005365046493
    - native_group_norm_backward-284040921814
    - logaddexp-370461030161
    - xlogy-217245736557
    - _softmax-256942343148
    - floor_divide-399780600497
    - lerp-631898481552
    - logaddexp2-278107559470
    - native_batch_norm-880420001786
    - softplus-660554682641

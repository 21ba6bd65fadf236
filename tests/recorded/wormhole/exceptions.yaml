# As ../exceptions.yaml, for Wormhole.
- reason: "The model computes softmax exactly and then rounds. ttnn approximates it."
  sim: imprecise
  model: pass
  ids:
    - _softmax-405397267154
- reason: "The simulator's random values repeat and correlate. The model draws from torch."
  sim: wrong
  model: pass
  ids:
    - randn-452121125516
- reason: "ttnn.lgamma is off by 0.0025 near its zeros. The model computes it exactly."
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
- reason: "Faults of ttnn that a probe shows, listed in reports/faults."
  sim: wrong
  model: pass
  ids:
    - _log_softmax-432728807037
    - clamp-369616409073
    - erfinv-666332098666
    - native_group_norm-005365046493
    - logaddexp-370461030161
    - xlogy-217245736557

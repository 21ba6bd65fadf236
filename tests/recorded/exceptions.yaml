# Every recorded case on which the model's outcome is not the simulator's. An entry that no longer holds fails the test.
- reason: "The `model` target computes log_softmax's gradient exactly and then rounds. ttnn sums in bfloat16."
  sim: imprecise
  model: pass
  ids:
    - _log_softmax_backward_data-547238758549
- reason: "The `model` target computes softmax and exp exactly and then rounds. ttnn approximates them."
  sim: imprecise
  model: pass
  ids:
    - _safe_softmax-290231159582
    - _safe_softmax-647870729320
    - _softmax-405397267154
    - _softmax-538724669945
- reason: "Sorting a row of over 2,048 values gets no answer on the simulator."
  sim: hang
  model: pass
  ids:
    - argsort-575620329956
    - sort-543669215364
- reason: "The simulator's random values repeat and correlate. The `model` target draws from torch."
  sim: wrong
  model: pass
  ids:
    - bernoulli-118303186755
    - bernoulli-399322788004
    - bernoulli-547468907771
    - bernoulli_-283144716047
    - exponential-860293247411
    - exponential-943655773858
    - native_dropout-281066214188
    - native_dropout-410298315745
    - native_dropout-742645858389
    - normal_functional-031787701665
    - normal_functional-592196467086
    - rand-482032492019
    - rand-823908181714
    - rand-651640184648
    - rand-900145835594
    - rand_like-428315893428
    - rand_like-484990290922
    - randint-021212848537
    - randint-125222330294
    - randint-235365551439
    - randint-669536082967
    - randn-452121125516
    - randn-737498036300
    - randn_like-387868351084
    - uniform-119770897614
    - uniform-846496492180
- reason: "ttnn.lgamma is off by 0.0025 near its zeros. The `model` target computes it exactly."
  sim: wrong
  model: pass
  ids:
    - lgamma-021142393999
    - lgamma-064147703108
    - lgamma-371842575036
- reason: "ttnn.embedding_bw loses part of a sum of many tokens into one row. The `model` target computes it exactly."
  sim: wrong
  model: pass
  ids:
    - embedding_dense_backward-031579188927
- reason: "A fault of ttnn: integers divided by a scalar give the bits of a float."
  sim: wrong
  model: pass
  ids:
    - fmod-855870833500
    - remainder-075951066400
    - remainder-141260054277
    - remainder-913629433117
- reason: "Faults of ttnn on chosen values, listed in docs/results/faults."
  sim: wrong
  model: pass
  ids:
    - _softmax-196041719648
    - add-437909956583
    - hardswish_backward-234460560201
    - hardswish_backward-236934328480
    - logaddexp-451694663379
    - softplus-452106838289
- reason: "Faults of ttnn on these shapes, listed in docs/results/faults."
  sim: wrong
  model: pass
  ids:
    - _scaled_dot_product_flash_attention_for_cpu-019404104635
    - convolution-416551217477
    - native_group_norm-156064586586
    - native_group_norm-961275650924
    - native_group_norm_backward-189180311238
    - native_group_norm_backward-284040921814
    - native_group_norm_backward-497608287596
- reason: "Faults of ttnn that a further probe shows, listed in docs/results/faults."
  sim: wrong
  model: pass
  ids:
    - _log_softmax-432728807037
    - _log_softmax-859673571916
    - _safe_softmax-702899193118
    - _softmax-256942343148
    - clamp-369616409073
    - erfinv-117508708992
    - erfinv-377590638434
    - erfinv-666332098666
    - floor_divide-399780600497
    - lerp-631898481552
    - logaddexp-370461030161
    - logaddexp-555002759429
    - logaddexp-565375953306
    - logaddexp2-278107559470
    - logaddexp2-382007347910
    - native_batch_norm-880420001786
    - native_group_norm-005365046493
    - remainder-916581171112
    - softplus-582362363636
    - softplus-660554682641
    - xlogy-217245736557
    - xlogy-729535015235
    - xlogy-844957443735

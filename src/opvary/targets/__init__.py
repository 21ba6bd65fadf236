"""Where kernels run: a card, the simulator, ttnn's mock device (`dry`), or the `model` target."""

TARGETS = ("card", "sim", "dry", "model")

"""Where kernels run: a card, the simulator, ttnn's mock device, or opvary's model."""

TARGETS = ("card", "sim", "dry", "model")

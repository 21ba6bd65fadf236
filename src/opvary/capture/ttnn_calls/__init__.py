"""Recording the ttnn calls of a program. Nothing here imports torch, but for `function`."""

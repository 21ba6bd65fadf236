"""Recording the ttnn calls of a program. Only the `function` module imports torch."""

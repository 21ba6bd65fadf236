"""ttnn's signatures, its objects as plain data, and the interceptor. Nothing here imports torch or ttnn."""

"""The parts of an op's name, for code that has stored data and no op records."""

TTNN = "ttnn"


def namespace_of(op: str) -> str:
    """Return `aten` for `aten.relu.default`, and `ttnn` for `ttnn.experimental.dropout`."""
    return op.partition(".")[0] if "." in op else ""


def short_name(op: str) -> str:
    """Return `relu` for `aten.relu.default` and for `ttnn.relu`."""
    parts = op.split(".")
    if namespace_of(op) in ("", TTNN):
        return parts[-1]
    return parts[1]

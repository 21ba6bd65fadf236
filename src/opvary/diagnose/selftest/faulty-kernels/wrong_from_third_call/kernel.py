"""The writer's double-buffer index wraps and the reader's sticks at 1, so the third call (and each odd one after) reads the call before."""

import ttnn

from opvary import kernel

STATE = {}


@kernel("aten.sigmoid.default")
def k(x):
    state = STATE.setdefault((tuple(x.shape), x.dtype), {"calls": 0, "slots": [None, None]})
    turn = state["calls"]
    state["calls"] += 1
    state["slots"][turn % 2] = ttnn.clone(x)
    return ttnn.sigmoid(state["slots"][min(turn, 1)])

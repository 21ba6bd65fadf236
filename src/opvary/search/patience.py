"""How long a search waits for a case, judged by what the op's sound cases took."""

from collections import defaultdict, deque
from functools import partial
from statistics import median

from opvary.ops.cost import cost
from opvary.runner.limits import default_timeout
from opvary.variation import Variation

_LEAST_SECONDS = 10.0
_MARGIN = 30  # sharding, row-major data and a busy host each slow a case severalfold
_REMEMBERED = 50


class Patience:
    """Time spent compiling does not count, so a cold cache is no hang."""

    def __init__(self, target: str) -> None:
        self._target = target
        self._sound: dict[str, deque[tuple[float, int]]] = defaultdict(partial(deque, maxlen=_REMEMBERED))

    def learn(self, variation: Variation, seconds: float) -> None:
        self._sound[variation.op].append((seconds, _work(variation)))

    def seconds_for(self, variation: Variation) -> float:
        work, sound = _work(variation), self._sound[variation.op]
        if not sound:  # what any run allows for this work, without its allowance for compiling
            return 3 * _LEAST_SECONDS + default_timeout(self._target, work) - default_timeout(self._target, 0)
        expected = median(seconds * max(work / done, 1) for seconds, done in sound)
        return float(round(max(_MARGIN * expected, _LEAST_SECONDS)))


def _work(variation: Variation) -> int:
    return max(cost(variation) - cost(Variation(variation.op, {})), 1)

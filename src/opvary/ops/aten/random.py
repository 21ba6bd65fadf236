"""Ops that draw random values."""

import math

from opvary.ops.record import PROBABILITY, SPREAD, RandomOutput
from opvary.ops.table import aten

_CHANCES = {"self": PROBABILITY, "p": PROBABILITY}

aten("rand rand_like", "random", random_output=RandomOutput(lambda _: (0, 1)))
aten("randn randn_like", "random")
aten("normal", "random", values={"std": SPREAD})
aten("uniform", "random", random_output=RandomOutput(lambda args: (args["from"], args["to"])))
aten("exponential", "random", random_output=RandomOutput(lambda _: (0, math.inf)))
aten("bernoulli", "random", values=_CHANCES, random_output=RandomOutput(lambda _: (0, 1), whole=True))
aten("native_dropout", "random", random_output=RandomOutput(lambda _: (0, 1), whole=True, form="mask"))
aten("randint randint_like randperm multinomial", "random")
aten(
    "randint randint_like",
    random_output=RandomOutput(lambda args: (args.get("low", 0), args["high"] - 1), whole=True),
)
aten("randperm", random_output=RandomOutput(lambda args: (0, args["n"] - 1), whole=True, form="permutation"))
aten(
    "multinomial",
    values=_CHANCES,
    random_output=RandomOutput(lambda args: (0, args["self"].shape[-1] - 1), True, "choice"),
)

"""Ops that draw random values."""

import math

from opvary.ops.record import PROBABILITY, SPREAD, Draws
from opvary.ops.table import aten

_CHANCES = {"self": PROBABILITY, "p": PROBABILITY}

aten("rand rand_like", "random", draws=Draws(lambda _: (0, 1)))
aten("randn randn_like", "random")
aten("normal", "random", values={"std": SPREAD})
aten("uniform", "random", draws=Draws(lambda args: (args["from"], args["to"])))
aten("exponential", "random", draws=Draws(lambda _: (0, math.inf)))
aten("bernoulli", "random", values=_CHANCES, draws=Draws(lambda _: (0, 1), whole=True))
aten("native_dropout", "random", draws=Draws(lambda _: (0, 1), whole=True, form="mask"))
aten("randint randint_like randperm multinomial", "random")
aten("randint randint_like", draws=Draws(lambda args: (args.get("low", 0), args["high"] - 1), whole=True))
aten("randperm", draws=Draws(lambda args: (0, args["n"] - 1), whole=True, form="permutation"))
aten(
    "multinomial", values=_CHANCES, draws=Draws(lambda args: (0, args["self"].shape[-1] - 1), True, "choice")
)

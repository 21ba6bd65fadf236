"""Round-trips random configs of every class, valid and damaged. test_real_calls runs it in a subprocess."""

import json
import os
import random

import ttnn

from opvary.data.tensor import Config, InvalidVariation, plain_from_json
from opvary.ttnn_api.arguments import check_value
from opvary.ttnn_api.convert import encode, rebuild, value_source
from opvary.ttnn_api.introspection import survey
from opvary.ttnn_api.signatures import RESHAPED_CLASSES, ParameterType, fields_in
from opvary.ttnn_api.surveys import bundled_surveys

installed = survey(ttnn)
rng = random.Random(0)
JUNK = [
    None,
    -1,
    0,
    2**31,
    2**40,
    1.5,
    "nan",
    "",
    "__class__",
    [],
    [0],
    [[]],
    [-1, 1],
    [[9, 9, 0, 0]],
    {"type": "os"},
]


def random_value(kind):
    if kind.name in installed["enums"]:
        return rng.choice(installed["enums"][kind.name]["members"].split())
    plain = {
        "None": None,
        "bool": rng.random() < 0.5,
        "float": rng.randint(1, 8) / 8,
        "int": rng.randint(1, 64),
        "list": [rng.randint(1, 3) for _ in range(3)],
        "CoreCoord": [rng.randint(1, 12), rng.randint(1, 9)],
        "CoreRangeSet": [[x, 0, x + rng.randint(0, 1), rng.randint(0, 7)] for x in rng.sample([0, 3, 6], 2)],
    }
    return plain[kind.name] if kind.name in plain else random_config(kind.name)


def random_config(name):
    parameters = fields_in(installed, name).values()
    fields = {
        field.name: random_value(rng.choice(field.types))
        for field in parameters
        if field.is_required or rng.random() < 0.7
    }
    fields.pop("legacy_rsqrt", None)  # ttnn 0.81.1 takes it, and ignores it
    if name == "MemoryConfig":
        is_nd = fields["memory_layout"] == "ND_SHARDED"
        if not is_nd:
            fields.pop("distribution", None)
        fields |= {
            "grid": random_value(ParameterType("CoreRangeSet")),
            "shard_shape": [2] * is_nd + [32, rng.randint(1, 99)],
        }
        if not is_nd and (fields["memory_layout"] == "INTERLEAVED" or rng.random() < 0.3):
            fields = {key: fields[key] for key in ("memory_layout", "buffer_type")}
    if name == "UnaryWithParam":
        fields["params"] = rng.sample([0.1, -3.0, 1e-5, "inf", 12345.5], rng.randint(0, 2))
    if name == "Tile":
        fields["tile_shape"] = [rng.choice([16, 32]), rng.choice([16, 32])]
    return Config(name, **fields)


def text_of(value):
    return json.dumps(value.to_json() if isinstance(value, Config) else value)


tried = refused = 0
for name in [*installed["classes"], *RESHAPED_CLASSES]:
    for _ in range(40):
        drawn = check_value([ParameterType(name)], random_config(name))
        first = encode(rebuild(ttnn, name, drawn))
        stored = plain_from_json(json.loads(text_of(first)))
        assert text_of(encode(rebuild(ttnn, name, stored))) == text_of(first), first
        assert text_of(encode(eval(value_source(stored, name)))) == text_of(first), first
        assert isinstance(drawn, str) or all(first[field] == drawn[field] for field in drawn), (drawn, first)
        tried += 1
        damaged = random_config(name).to_json() | {
            rng.choice([*fields_in(installed, name), "other"]): rng.choice(JUNK)
        }
        try:
            rebuild(ttnn, name, plain_from_json(damaged))
        except InvalidVariation:
            refused += 1
        except (RuntimeError, TypeError):  # ttnn's own refusal, which the worker reports
            pass

print(
    json.dumps(
        {
            "tried": tried,
            "refused": refused,
            "is_current": all(
                installed["ttnn"] != other["ttnn"] or installed == other for other in bundled_surveys()
            ),
        }
    ),
    flush=True,
)
os._exit(0)

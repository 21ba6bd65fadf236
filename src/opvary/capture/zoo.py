"""Capturing the models that `variations/zoo/models.txt` lists."""

import argparse
import re
from dataclasses import replace
from functools import partial

from opvary.capture import zoo_models
from opvary.capture.model_capture import capture_source, capture_spec, make_request
from opvary.capture.models import from_function
from opvary.capture.options import add_capture_options
from opvary.capture.thinning import without_long_loops
from opvary.files import bundled_folder, read_text
from opvary.groups import group_by
from opvary.inputs.variation_file import VariationFile


def _parse_entry(line: str) -> tuple[str, argparse.Namespace]:
    """Return the model and the capture options in one line of the list."""
    parser = argparse.ArgumentParser()
    add_capture_options(parser)
    spec, *words = line.split()
    options = parser.parse_args(words)
    suffix = ("_train" if options.train else "") + ("_core" if options.decompose else "")
    options.model_name = options.model_name or spec.partition(":")[2].replace("-", "_") + suffix
    return spec, options


def _read_entries() -> dict[str, str]:
    """Return each model's line in the list, by the model's name."""
    lines = read_text(bundled_folder("variations") / "zoo" / "models.txt").splitlines()
    return {_parse_entry(line)[1].model_name: line for line in lines if line and not line.startswith("#")}


ENTRIES = _read_entries()


def capture_entry(name: str) -> VariationFile:
    """Capture one zoo model, in the compact form in which the zoo is stored."""
    spec, options = _parse_entry(ENTRIES[name])
    if spec.startswith("zoo:"):
        build = partial(from_function, getattr(zoo_models, spec.removeprefix("zoo:")))
        request = make_request(spec, options, "none")
        file = capture_source(build, request, options, "bfloat16", source=spec, name=name)
    else:
        file = capture_spec(spec, options, "bfloat16")
    variations = without_long_loops(file.variations)
    return replace(
        file,
        variations=[
            replace(variation, modules=_merge_numbered_modules(variation.modules)) for variation in variations
        ],
    )


def _merge_numbered_modules(modules: dict[str, int]) -> dict[str, int]:
    """Merge names such as `layers.0.mlp` and `layers.1.mlp` into `layers.*.mlp`, to keep files small."""
    patterns = {}
    for names in group_by(modules, lambda name: re.sub(r"\d+", "*", name)).values():
        columns = zip(*(re.split(r"(\d+)", name) for name in names), strict=True)
        pattern = "".join(column[0] if len(set(column)) == 1 else "*" for column in columns)
        patterns[pattern] = sum(modules[name] for name in names)
    return patterns

"""The table of options that commands share. Nothing here imports torch.

Each command names the options that it honours, with `add_options`, and the others are refused.
"""

from __future__ import annotations

import argparse
import math
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

from opvary.data.board_types import BOARD_TYPES, board_type
from opvary.data.mesh import MeshShape, mesh_text, parse_mesh
from opvary.data.store import Run
from opvary.data.variation import FIDELITIES, Settings
from opvary.errors import UserError
from opvary.inputs.variation_file import BUNDLED_SETS, find_variation_files
from opvary.kernel_api.loading import OPS_FILE
from opvary.targets import TARGETS
from opvary.targets.stack import CHIPS, MESH_CHIP

_DEFAULT_DEVICE_PARAMS = {"l1_small_size": 32768}
_NEVER_RESTORED = ("on_hang", "in_process", "report_dir")  # a stored file never supplies a command to run
_RESTORED_ONLY_ON_RESUME = ("variations", "sample", "strict", "no_retry", "cards", "no_reset", "busy_timeout")
_CARD_OPTIONS = ("no_reset", "busy_timeout")
_MAY_BE_CARD = (None, "auto", "card")


@dataclass(frozen=True)
class RunOptions:
    """Each field is the option of that name; see `OPTIONS`."""

    target: str = "auto"
    arch: str = "blackhole"
    device_param: tuple[str, ...] = ()
    variations: tuple[str, ...] = ()
    kernels: tuple[str, ...] = ()
    load: tuple[str, ...] = ()
    report_dir: str | None = None
    seed: int = 0
    observed: bool = False
    case_timeout: float | None = None
    max_elements: int | None = None
    dtype: str | None = None
    fidelity: str | None = None
    fp32_accumulate: bool = False
    no_approximate: bool = False
    min_pcc: float | None = None
    strict: bool = False
    in_process: bool = False
    compile: bool = False
    sample: int | None = None
    repeat: int = 1
    no_retry: bool = False
    cards: str | None = None
    on_hang: str | None = None
    no_reset: bool = False
    watcher: bool = False
    busy_timeout: float = 600
    packer_accumulate: bool = False
    quick: bool = False
    mesh: str | None = None
    board: str | None = None

    @classmethod
    def from_namespace(cls, parsed: argparse.Namespace) -> RunOptions:
        given = {field.name: getattr(parsed, field.name, None) for field in fields(cls)}
        if given["board"]:
            given["arch"] = board_type(given["arch"] or BOARD_TYPES[given["board"]].chip, given["board"]).chip
        if given["mesh"]:
            given["arch"] = given["arch"] or MESH_CHIP
        frozen: dict[str, Any] = {
            name: tuple(value) if isinstance(value, list) else value for name, value in given.items()
        }
        return cls(**{name: value for name, value in frozen.items() if value is not None})

    @classmethod
    def from_values(cls, values: Mapping[str, Any]) -> RunOptions:
        """Build options from Python values, which are validated like command-line arguments."""
        return cls.from_namespace(parse_values(values))

    @classmethod
    def from_run(cls, run: Run, given: Mapping[str, Any], *, resuming: bool = False) -> RunOptions:
        """Return a stored run's options, overridden by those `given` on the command line, as in `vars(args)`.

        The options that choose cases and boards are restored only when `resuming`.
        """
        stored = {**run.info.invocation, **run.info.options}
        if isinstance(params := stored.get("device_params"), dict):
            stored["device_param"] = [
                f"{key}={value}" for key, value in params.items() if _DEFAULT_DEVICE_PARAMS.get(key) != value
            ]
        if run.info.chip in CHIPS and not resuming:  # a card's chip is not in its options
            stored["arch"] = run.info.chip
        names = {field.name for field in fields(cls)}
        left_out = {"target", *_NEVER_RESTORED, *(() if resuming else _RESTORED_ONLY_ON_RESUME)}
        if (given.get("target") or run.info.target) == "model":
            left_out.add("watcher")
        if given.get("target") == "card" or given.get("arch") not in (None, stored.get("arch")):
            left_out.add("board")
        try:
            old = cls.from_values({name: value for name, value in stored.items() if name in names - left_out})
        except UserError as error:
            raise UserError(f"{run.path}: the run's options in run.json cannot be used: {error}") from None
        new = {
            name: value
            for name, value in given.items()
            if name in names and value is not None and value is not False
        }
        new["device_param"] = [*old.device_param, *new.get("device_param", ())]
        return cls.from_namespace(argparse.Namespace(**{**asdict(old), "target": run.info.target, **new}))

    def invocation(self) -> dict[str, Any]:
        """Return the options to store for `from_run`, with absolute paths so that they work from any folder."""
        paths = {
            name: list(map(absolute_if_exists, getattr(self, name)))
            for name in ("variations", "kernels", "load")
        }
        return {
            name: value for name, value in (asdict(self) | paths).items() if value and name != "report_dir"
        }

    def command_line(self) -> list[str]:
        """Return the command-line arguments that give these options."""
        changed = {name: value for name, value in asdict(self).items() if value != getattr(RunOptions, name)}
        if self.target not in _MAY_BE_CARD:
            changed = {name: value for name, value in changed.items() if name not in _CARD_OPTIONS}
        if self.mesh:  # which changes the default chip
            changed["arch"] = self.arch
        return [word for flag in _flags(changed) for word in flag]

    @property
    def mesh_shape(self) -> MeshShape | None:
        return parse_mesh(self.mesh) if self.mesh else None

    @property
    def settings(self) -> Settings:
        approximate = False if self.no_approximate else None
        return Settings(
            self.fidelity, self.fp32_accumulate or None, approximate, self.packer_accumulate or None
        )

    @property
    def device_params(self) -> dict[str, int]:
        pairs = (param.partition("=") for param in self.device_param)
        return _DEFAULT_DEVICE_PARAMS | {key: int(value, 0) for key, _, value in pairs}

    @property
    def kernel_folders(self) -> list[Path]:
        for folder in self.kernels:
            if not Path(folder).is_dir():
                raise UserError(f"--kernels {folder}: no such folder")
            if not any(Path(folder).glob("*.py")):
                raise UserError(f"--kernels {folder}: there are no kernel files (*.py) in this folder")
        return [Path(folder).resolve() for folder in self.kernels]

    @property
    def definitions(self) -> list[str]:
        """The modules and files that define custom ops: `--load`, and each kernel folder's `torch_ops.py`."""
        named = [str(Path(source).resolve()) if source.endswith(".py") else source for source in self.load]
        return named + [str(file) for folder in self.kernel_folders if (file := folder / OPS_FILE).is_file()]

    def input_files(self) -> list[Path]:
        """Return the files that these options name, which no output may replace."""
        variations = find_variation_files(self.variations) if self.variations else []
        kernels = [file for folder in self.kernel_folders for file in folder.glob("*.py")]
        return [*variations, *kernels, *map(Path, self.load)]

    def check_target(self, target: str) -> None:
        """Refuse the options that this target cannot honour."""
        if self.cards and target != "card":
            raise UserError(f"--cards needs the target card, not {target}")
        if self.board and target == "card":
            raise UserError(
                "--board is for the targets sim, dry and model; --cards chooses among real boards"
            )
        if self.compile and target != "dry":
            raise UserError(f"--compile is for the target dry; {target} does not need it")
        if self.watcher and target == "model":
            raise UserError("--watcher needs real ttnn, which the target model does not use")
        if self.on_hang and self.in_process:
            raise UserError("--on-hang cannot be used with --in-process, which detects no hang")

    def result_affecting(self) -> dict[str, Any]:
        """Return the options that can change a case's result."""
        names = ("arch", "seed", "observed", "dtype", "fidelity", "fp32_accumulate", "no_approximate")
        more = ("min_pcc", "compile", "repeat", "max_elements", "watcher", "device_params")
        given = [name for name in ("mesh", "board") if getattr(self, name)]
        return {name: getattr(self, name) for name in (*names, *more, "packer_accumulate", "quick", *given)}


def parse_values(values: Mapping[str, Any]) -> argparse.Namespace:
    """Parse a run's options that are given by name, as if they were typed."""
    if unknown := sorted(values.keys() - RUN_OPTIONS):
        raise UserError(f"there is no run option {unknown[0]!r}; there are {', '.join(sorted(RUN_OPTIONS))}")
    parser = argparse.ArgumentParser(exit_on_error=False)
    add_options(parser, RUN_OPTIONS)
    try:
        parsed = parser.parse_args(["=".join(flag) for flag in _flags(values)])
    except argparse.ArgumentError as error:
        raise UserError(str(error)) from None
    refuse_card_options(parsed)
    return parsed


def absolute_if_exists(name: str) -> str:
    """Return the absolute form of an existing path. Leave the name of a module or a bundled set as it is."""
    return str(Path(name).resolve()) if name not in BUNDLED_SETS and Path(name).exists() else name


def _flags(values: Mapping[str, Any]) -> list[list[str]]:
    """Return each option as `[flag]` or `[flag, value]`, repeated for each item of a list or a mapping."""
    flags = []
    for name, value in values.items():
        for item in _option_values(value):
            if item is True:
                flags.append([_flag(name)])
            elif item is not None and item is not False:
                flags.append([_flag(name), str(item)])
    return flags


def _option_values(value: Any) -> Any:
    if isinstance(value, Mapping):
        return [f"{key}={item}" for key, item in value.items()]
    return value if isinstance(value, list | tuple) else [value]


def _checked_type(
    convert: Callable[[str], Any], accepts: Callable[[Any], bool], expected: str
) -> Callable[[str], Any]:
    """Return an argparse `type` that converts with `convert` and validates with `accepts`."""

    def parse(text: str) -> Any:
        try:
            if accepts(value := convert(text)):
                return value
        except (ValueError, OverflowError):
            pass
        raise argparse.ArgumentTypeError(f"{text!r} is not {expected}")

    return parse


count = _checked_type(int, lambda value: value > 0, "a whole number above 0")
seconds = _checked_type(float, lambda value: 0 < value < math.inf, "a number of seconds above 0")
_element_count = _checked_type(
    lambda text: int(float(text)), lambda value: value > 0, "a number above 0, such as 1e8"
)
correlation = _checked_type(float, lambda value: -1 <= value <= 1, "a number from -1 to 1")
_device_param = _checked_type(
    str,
    lambda text: text.partition("=")[0].isidentifier() and int(text.partition("=")[2], 0) >= 0,
    "KEY=NUMBER, as in l1_small_size=65536",
)


def _parse_fidelity(text: str) -> str:
    return next((name for name in FIDELITIES if name.lower() == text.lower()), text)


def _parse_mesh(text: str) -> str:
    try:
        return mesh_text(parse_mesh(text))
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _parse_shard(text: str) -> str:
    parts = re.fullmatch(r"([0-9]{1,6})/([0-9]{1,6})", text)
    if parts is None or not 1 <= int(parts[1]) <= int(parts[2]):
        raise argparse.ArgumentTypeError(f"{text!r} is not I/N with I from 1 to N")
    return f"{int(parts[1])}/{int(parts[2])}"


def _valued_option(metavar: str | None, text: str, **more: Any) -> dict[str, Any]:
    return {"metavar": metavar, "help": text, **more}


def _repeatable(metavar: str, text: str, **more: Any) -> dict[str, Any]:
    return _valued_option(metavar, f"{text}; repeatable", action="append", **more)


def _switch(text: str) -> dict[str, Any]:
    return {"action": "store_true", "help": text}


# The keywords for `add_argument`, by option. Defaults are those of `RunOptions`.
_DEVICE = {
    "target": _valued_option(
        None,
        "where to run; auto picks the first available of card, sim and model",
        choices=("auto", *TARGETS),
    ),
    "arch": _valued_option(
        None, "the chip of the sim, dry and model targets (default blackhole)", choices=tuple(CHIPS)
    ),
    "board": _valued_option(
        None,
        "the board that sim, dry and model stand for (default: the one that a case was captured on, "
        "or else p150 or n150)",
        choices=tuple(BOARD_TYPES),
    ),
    "mesh": _valued_option(
        "1x2", "open a mesh of this shape, by default of Wormholes, and start its fabric", type=_parse_mesh
    ),
    "device_param": _repeatable("KEY=VALUE", "a keyword argument for ttnn.open_device", type=_device_param),
    "in_process": _switch("run kernels in this process instead of a worker, for --pdb and gdb"),
    "case_timeout": _valued_option(
        "S", "seconds until a case counts as hung (default: based on its size)", type=seconds
    ),
    "cards": _valued_option(
        "0,2", "the boards to use: indices into TT_VISIBLE_DEVICES, PCI addresses, or all"
    ),
    "on_hang": _valued_option("CMD", "a command to run on a hung device, before anything is killed"),
    "no_reset": _switch("after a hang, stop using the board instead of resetting it"),
    "watcher": _switch("turn on tt-metal's watcher"),
    "busy_timeout": _valued_option("S", "seconds to wait for a busy card (default 600)", type=seconds),
}
_KERNELS = {
    "kernels": _repeatable("DIR", "a folder of kernel files, which take precedence over the bundled ones"),
    "load": _repeatable("MODULE", "a module or Python file that defines custom torch ops"),
}
_PRECISION = {
    "dtype": _valued_option(
        None, "override the floating dtype", choices=("bfloat16", "float32", "bfloat8_b", "bfloat4_b")
    ),
    "fidelity": _valued_option(None, "override the math fidelity", choices=FIDELITIES, type=_parse_fidelity),
    "fp32_accumulate": _switch("accumulate in float32"),
    "packer_accumulate": _switch("accumulate a matmul's partial sums in L1 (ttnn's packer_l1_acc)"),
    "no_approximate": _switch("turn off approximate math"),
}
_CASE = {
    "seed": _valued_option(
        "N", "the random seed, which with a variation's id determines its inputs (default 0)", type=int
    ),
    "observed": _switch("draw inputs from the ranges that the capture observed"),
    "max_elements": _valued_option(
        "N", "skip cases with more elements (default: based on host memory)", type=_element_count
    ),
    "min_pcc": _valued_option("X", "also call a result wrong when its PCC is below X", type=correlation),
    "quick": _switch("run each variation only on typical inputs (its first probe)"),
    "compile": _switch("on the dry target, also compile each case's device kernels"),
    "repeat": _valued_option("N", "run each case N times and compare the outputs bit for bit", type=count),
    "no_retry": _switch("do not try a failed case again"),
}
_RUN = {
    "variations": _repeatable(
        "PATH", "a variation file, a folder of them, a run, or the set zoo, ttnn or opinfo"
    ),
    "sample": _valued_option("N", "run N varied, cheap variations of each op", type=count),
    "shard": _valued_option("I/N", "run part I of N, balanced by cost; I counts from 1", type=_parse_shard),
    "report_dir": _valued_option("DIR", "where the run is written (default: a new folder under reports/)"),
    "strict": _switch("also fail on imprecise and on every outcome that skips"),
    "known": _valued_option("FILE", "expect the failures that this file lists"),
    "resume": _valued_option("DIR", "finish this interrupted run, with the options that it had"),
    "reuse": _valued_option("DIR", "reuse this run's results for the cases in which nothing has changed"),
    "reuse_on_card": _switch("allow --reuse on a card, which may itself have changed"),
}
_PYTEST = {
    "explore": _valued_option("SECONDS", "also search each op for faults, for this long", type=seconds)
}
OPTIONS = _RUN | _PYTEST | _KERNELS | _PRECISION | _CASE | _DEVICE

DEVICE_OPTIONS = frozenset(_DEVICE)
KERNEL_OPTIONS = frozenset(_KERNELS)
PRECISION_OPTIONS = frozenset(_PRECISION)
CASE_OPTIONS = frozenset(_CASE)
# The options that `Runner.run` honours, and those that a whole run honours.
RUNNER_OPTIONS = DEVICE_OPTIONS | KERNEL_OPTIONS | PRECISION_OPTIONS | CASE_OPTIONS
RUN_OPTIONS = RUNNER_OPTIONS | frozenset(_RUN)


def option_arguments(names: Collection[str]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each option's flag and its keywords for `add_argument` or pytest's `addoption`."""
    for name in sorted(names, key=list(OPTIONS).index):
        yield _flag(name), OPTIONS[name]


def add_options(parser: argparse.ArgumentParser, names: Collection[str], title: str = "run options") -> None:
    """Add the shared options that a command honours. Its help lists them after its own."""
    group = parser.add_argument_group(title)
    for flag, keywords in option_arguments(names):
        group.add_argument(flag, **keywords)


def refuse_options(args: argparse.Namespace, names: Iterable[str], situation: str) -> None:
    """Refuse those of these options that were given, since they have no effect in this `situation`.

    An option counts as given unless it is None, False or an empty list.
    """
    values = {name: getattr(args, name, None) for name in sorted(names)}
    given = [
        name for name, value in values.items() if value is not None and value is not False and value != []
    ]
    if given:
        raise UserError(f"{', '.join(map(_flag, given))} cannot be used {situation}")


def refuse_card_options(args: argparse.Namespace) -> None:
    """Refuse the options for cards if another target is named. With `auto`, they apply if it finds a card."""
    if (target := getattr(args, "target", None)) not in _MAY_BE_CARD:
        refuse_options(args, _CARD_OPTIONS, f"with the target {target}, which has no card")


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"

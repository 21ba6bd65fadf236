"""The options of every command that runs kernels. Nothing here imports torch."""

from __future__ import annotations

import argparse
import math
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

from opvary.errors import UserError
from opvary.formats.variation_file import BUNDLED_SETS
from opvary.registry.loading import OPS_FILE
from opvary.result import Run
from opvary.targets import TARGETS
from opvary.targets.stack import CHIPS
from opvary.variation import Settings
from opvary.variation.call import FIDELITIES

_DEVICE_PARAMS = {"l1_small_size": 32768}
_NEVER_RESTORED = ("on_hang", "in_process", "report_dir")  # a stored file never supplies a command to run
_ONLY_RESUMED = ("variations", "sample", "strict", "no_retry", "cards", "no_reset", "busy_timeout")


@dataclass(frozen=True)
class RunOptions:
    """Each field is the option of that name; see `add_run_options`."""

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

    @classmethod
    def from_namespace(cls, parsed: argparse.Namespace) -> RunOptions:
        given = {field.name: getattr(parsed, field.name, None) for field in fields(cls)}
        frozen: dict[str, Any] = {
            name: tuple(it) if isinstance(it, list) else it for name, it in given.items()
        }
        return cls(**{name: value for name, value in frozen.items() if value is not None})

    @classmethod
    def checked(cls, values: Mapping[str, Any]) -> RunOptions:
        """From plain values, which are checked as if they were typed."""
        return cls.from_namespace(parse_values(values))

    @classmethod
    def restored(cls, run: Run, given: Mapping[str, Any], *, resuming: bool = False) -> RunOptions:
        """A stored run's options, under those `given` on the command line, as `vars(args)` has them.

        Which cases the run chose, and on which boards, is restored only for `resuming` it.
        """
        stored = {**run.info.invocation, **run.info.options}
        if isinstance(params := stored.get("device_params"), dict):
            stored["device_param"] = [
                f"{key}={it}" for key, it in params.items() if _DEVICE_PARAMS.get(key) != it
            ]
        if run.info.chip in CHIPS and not resuming:  # a card's chip is not in its options
            stored["arch"] = run.info.chip
        names = {field.name for field in fields(cls)}
        left_out = {"target", *_NEVER_RESTORED, *(() if resuming else _ONLY_RESUMED)}
        try:
            old = cls.checked({name: it for name, it in stored.items() if name in names - left_out})
        except UserError as error:
            raise UserError(f"{run.path}: the run's options in run.json cannot be used: {error}") from None
        new = {name: it for name, it in given.items() if name in names and it is not None and it is not False}
        new["device_param"] = [*old.device_param, *new.get("device_param", ())]
        return cls.from_namespace(argparse.Namespace(**{**asdict(old), "target": run.info.target, **new}))

    def invocation(self) -> dict[str, Any]:
        """What `restored` needs, from whatever folder."""
        paths = {name: list(map(anywhere, getattr(self, name))) for name in ("variations", "kernels", "load")}
        return {name: it for name, it in (asdict(self) | paths).items() if it and name != "report_dir"}

    def words(self) -> list[str]:
        """The command line that gives these options."""
        changed = {name: it for name, it in asdict(self).items() if it != getattr(RunOptions, name)}
        return [word for flag in _flags(changed) for word in flag]

    @property
    def settings(self) -> Settings:
        approximate = False if self.no_approximate else None
        return Settings(
            self.fidelity, self.fp32_accumulate or None, approximate, self.packer_accumulate or None
        )

    @property
    def device_params(self) -> dict[str, int]:
        pairs = (param.partition("=") for param in self.device_param)
        return _DEVICE_PARAMS | {key: int(value, 0) for key, _, value in pairs}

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

    def deciding(self) -> dict[str, Any]:
        """The options that can change a case's result."""
        names = ("arch", "seed", "observed", "dtype", "fidelity", "fp32_accumulate", "no_approximate")
        more = ("min_pcc", "compile", "repeat", "max_elements", "watcher", "device_params")
        return {name: getattr(self, name) for name in (*names, *more, "packer_accumulate", "quick")}


def parse_values(values: Mapping[str, Any], *more: Callable[..., None]) -> argparse.Namespace:
    """Options by name, as if they were typed. Each of `more` adds options, as `add_run_options` does."""
    parser = argparse.ArgumentParser(exit_on_error=False)
    for add_options in (add_run_options, *more):
        add_options(parser.add_argument)
    names = vars(parser.parse_args([]))
    if unknown := sorted(set(values) - set(names)):
        raise UserError(f"there is no run option {unknown[0]!r}; there are {', '.join(names)}")
    try:
        return parser.parse_args(["=".join(flag) for flag in _flags(values)])
    except argparse.ArgumentError as error:
        raise UserError(str(error)) from None


def anywhere(name: str) -> str:
    return str(Path(name).resolve()) if name not in BUNDLED_SETS and Path(name).exists() else name


def _flags(values: Mapping[str, Any]) -> list[list[str]]:
    return [
        [f"--{name.replace('_', '-')}", *([] if item is True else [str(item)])]
        for name, value in values.items()
        for item in _items(value)
        if item is not None and item is not False
    ]


def _items(value: Any) -> Any:
    if isinstance(value, Mapping):
        return [f"{key}={it}" for key, it in value.items()]
    return value if isinstance(value, list | tuple) else [value]


def _number(kind: Callable[[str], Any], accepts: Callable[[Any], bool], wanted: str) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        try:
            if accepts(value := kind(text)):
                return value
        except (ValueError, OverflowError):
            pass
        raise argparse.ArgumentTypeError(f"{text!r} is not {wanted}")

    return parse


count = _number(int, lambda value: value > 0, "a whole number above 0")
seconds = _number(float, lambda value: 0 < value < math.inf, "a number of seconds above 0")
_size = _number(lambda text: int(float(text)), lambda value: value > 0, "a number above 0, such as 1e8")
correlation = _number(float, lambda value: -1 <= value <= 1, "a number from -1 to 1")
_device_param = _number(
    str,
    lambda text: text.partition("=")[0].isidentifier() and int(text.partition("=")[2], 0) >= 0,
    "KEY=NUMBER, as in l1_small_size=65536",
)


def add_device_options(add: Callable[..., Any]) -> None:
    add("--arch", choices=tuple(CHIPS), help="the chip for sim, dry and model (default blackhole)")
    about = "an argument for opening the device; repeatable"
    add("--device-param", action="append", metavar="KEY=VALUE", help=about, type=_device_param)


def add_run_options(add: Callable[..., Any]) -> None:
    """`add` is argparse's `add_argument` or pytest's `addoption`. Defaults are those of `RunOptions`."""

    def many(flag: str, metavar: str, text: str, **more: Any) -> None:
        add(flag, action="append", metavar=metavar, help=f"{text}; repeatable", **more)

    def switch(flag: str, text: str) -> None:
        add(flag, action="store_true", help=text)

    add(
        "--target",
        choices=("auto", *TARGETS),
        help="where kernels run; auto takes card, else sim, else model",
    )
    add_device_options(add)
    many("--variations", "PATH", "a variation file, a folder of them, a run, zoo or ttnn")
    many("--kernels", "DIR", "more kernel files, which take precedence over the bundled ones")
    many("--load", "MODULE", "a module or Python file that defines custom torch ops")
    add("--report-dir", metavar="DIR", help="where the run is written (default: a new folder under reports/)")
    add("--seed", type=int, metavar="N", help="inputs depend only on this and the variation's id (default 0)")
    switch("--observed", "draw inputs from the ranges that the capture observed")
    add("--case-timeout", type=seconds, metavar="S", help="when a case counts as hung (default: by its work)")
    add("--max-elements", type=_size, metavar="N", help="larger cases are not run (default: by the memory)")
    add(
        "--dtype",
        choices=("bfloat16", "float32", "bfloat8_b", "bfloat4_b"),
        help="override the floating dtype",
    )
    add("--fidelity", choices=FIDELITIES, type=_fidelity, help="override the math fidelity")
    switch("--fp32-accumulate", "accumulate in float32")
    switch("--packer-accumulate", "let the packer add up a product's partial sums, in L1")
    switch("--no-approximate", "turn off approximate math")
    add("--min-pcc", type=correlation, metavar="X", help="also call a result wrong when its PCC is below X")
    switch("--quick", "run only the first probe of each variation")
    switch("--strict", "also fail on imprecise and on every outcome that skips")
    switch("--in-process", "no worker process, for --pdb and gdb")
    switch("--compile", "on dry, also compile each case's device kernels")
    add("--sample", type=count, metavar="N", help="run N varied, cheap variations of each op")
    add("--repeat", type=count, metavar="N", help="run each case N times and compare the outputs bit for bit")
    switch("--no-retry", "do not try a failed case again")
    add(
        "--cards",
        metavar="0,2",
        help="the boards to use: places within TT_VISIBLE_DEVICES, addresses, or all",
    )
    add("--on-hang", metavar="CMD", help="a command to run on a hung device, before anything is killed")
    switch("--no-reset", "after a hang, stop using the board instead of resetting it")
    switch("--watcher", "turn on tt-metal's watcher")
    add("--busy-timeout", type=seconds, metavar="S", help="how long to wait for a busy card (default 600)")


def _fidelity(text: str) -> str:
    return next((name for name in FIDELITIES if name.lower() == text.lower()), text)


flags_for = Settings.flags

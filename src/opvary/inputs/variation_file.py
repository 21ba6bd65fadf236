"""opvary's own format: one JSON file per model, with one variation on each line."""

import json
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any

import msgspec

from opvary.data.store import RESULTS_FILE, load_run
from opvary.data.tensor import InvalidVariation, file_digest, map_stored_values, validated
from opvary.data.variation import TTNN, RecordedDevice, Settings, Variation, merge, namespace_of, tensors_in
from opvary.errors import UserError
from opvary.files import (
    BLANK_CHECKSUM,
    FileKind,
    Output,
    bundled_folder,
    files_in,
    parse_json,
    read_text,
    with_checksum,
)
from opvary.inputs.opinfo import OPINFO, opinfo_file

FORMAT = 1
BUNDLED_SETS = ("zoo", "ttnn", OPINFO)
_MARKS_OF_OPVARY = ("checksum", "source", "finished")


def _is_replaceable(text: str) -> bool:
    """Return whether this is a variation file that is empty, or that was not written by hand."""
    if not FileKind.json_object("a variation file", "variations", "format").recognises(text):
        return False
    raw = json.loads(text)
    # Some captures from before checksums show their origin only in their entries.
    return not raw["variations"] or any(key in raw for key in _MARKS_OF_OPVARY) or '"modules":' in text


VARIATION_FILE = FileKind("a variation file that opvary wrote", _is_replaceable)


class _FileJson(msgspec.Struct):
    """The top level of a variation file. No field but `variations` changes what runs."""

    variations: list[Any]
    format: Annotated[int, msgspec.Meta(ge=1)] = FORMAT
    model: str | None = None
    # Remarks
    about: Any = None
    comment: Any = None
    description: Any = None
    notes: Any = None
    # How the file was made
    checksum: Any = None
    source: Any = None
    inputs: list[str] = []
    settings: dict[str, Any] = {}  # the keywords that built the captured model
    weights: str = ""
    train: str = ""
    decode: bool = False
    decompose: bool = False
    versions: dict[str, str] = {}
    target: str = ""
    seed: int = 0
    # What its capture lacks
    finished: bool | None = None
    read_back: str = ""
    stopped: str = ""
    unseen: dict[str, Any] = {}


@dataclass(frozen=True)
class VariationFile:
    """The variations of one model, with the file's header."""

    model: str
    variations: list[Variation]
    about: dict[str, Any] = field(default_factory=dict)  # the header's other fields, such as `source`

    def text(self, folder: Path | None = None) -> str:
        """Return the file's text. Paths of tensor files are relative to `folder`, so both can move together."""
        entries = [variation.to_json() for variation in self.variations]
        if folder:
            entries = map_stored_values(
                entries, lambda tensor: tensor | {"file": os.path.relpath(tensor["file"], folder)}
            )
        header = json.dumps(
            {"format": FORMAT, "model": self.model, "checksum": BLANK_CHECKSUM, **self.about}
        )[:-1]
        lines = ",\n".join(json.dumps(entry, allow_nan=False) for entry in entries)
        return with_checksum(f'{header}, "variations": [\n{lines}\n]}}\n')

    def summary(self) -> str:
        variations = self.variations
        return (
            f"{len(variations):,} variations of {len({variation.op for variation in variations})} ops, "
            f"{sum(variation.calls for variation in variations):,} calls, "
            f"{sum(bool(variation.incomplete) for variation in variations)} incomplete"
        )

    def save(self, destination: Output | Path) -> bool:
        """Write the file, and return whether it was written. One without variations replaces no other."""
        output = destination if isinstance(destination, Output) else Output(destination, VARIATION_FILE)
        return output.write(self.text(output.path.resolve().parent), empty=not self.variations)


def read_variation_file(path: Path) -> VariationFile:
    return parse_variation_file(read_text(path), path)


def parse_variation_file(text: str, path: Path) -> VariationFile:
    """Return the file's variations: checked, canonical, and credited to its model."""
    from opvary.inputs import grid  # imported late: these load torch, which writing a file does not need
    from opvary.ops import canonical

    raw = parse_json(text, path)
    header = _checked_header(raw, path)
    entries = header.variations
    model = (path.stem if header.model is None else header.model).encode(errors="replace").decode()
    variations, has_files = [], '"stored"' in text
    try:
        combinations = 0
        for number, entry in enumerate(entries, 1):  # noqa: B007  (the error names it)
            if grid.has_grid(entry):
                combinations += grid.combinations(entry)
                grid.check_count(combinations)
        for number, entry in enumerate(entries, 1):
            located = map_stored_values(entry, partial(_locate_tensor_file, path)) if has_files else entry
            if grid.has_grid(entry):
                expanded = grid.expand(located, f"{path}: entry {number}: ")
            else:
                expanded = [canonical(Variation.from_json(located))]
            first = expanded[0]
            if first.device != RecordedDevice() and namespace_of(first.op) != TTNN and not first.incomplete:
                raise InvalidVariation("'device' is only for a ttnn call; use --arch and --device-param")
            if namespace_of(first.op) != TTNN and any(spec.placement for spec in tensors_in(first.args)):
                raise InvalidVariation("'placement' is only for a ttnn call on a mesh")
            variations += [replace(variation, models={model: variation.calls}) for variation in expanded]
    except InvalidVariation as error:
        op = f" ({entry['op']!s:.100})" if isinstance(entry, dict) and "op" in entry else ""
        raise UserError(f"{path}: entry {number}{op}: {error}") from None
    about = {
        key: value for key, value in raw.items() if key not in ("format", "model", "checksum", "variations")
    }
    return VariationFile(model, variations, about)


def _checked_header(raw: Any, path: Path) -> _FileJson:
    if not isinstance(raw, dict) or "variations" not in raw:
        raise UserError(f'{path}: not a variation file: expected an object with a "variations" list')
    if type(version := raw.get("format")) is int and version > FORMAT:
        raise UserError(
            f"{path}: format {version} is newer than this opvary reads ({FORMAT}); upgrade opvary"
        )
    for key in raw:
        if key in ("grid", "before", "prelude", "device") or (
            key == "settings" and not _has_model_settings(raw)
        ):
            raise UserError(
                f"{path}: {key!r} has no effect at the top level; put it in each entry that needs it"
            )
    try:
        return validated(raw, _FileJson)
    except InvalidVariation as error:
        raise UserError(f"{path}: at the top level: {error}") from None


def _has_model_settings(raw: dict[str, Any]) -> bool:
    """Return whether the top-level `settings` are a capture's record of `--set`, and not compute settings."""
    if "versions" not in raw or not isinstance(raw["settings"], dict):
        return False
    if raw["settings"].keys().isdisjoint(setting.name for setting in fields(Settings)):
        return True
    # A user's own function may take a keyword of such a name. A capture writes them just before `weights`.
    return ".py:" in str(raw.get("source")) and ("settings", "weights") in pairwise(raw)


def _locate_tensor_file(variation_file: Path, stored: dict[str, Any]) -> dict[str, Any]:
    """Add the absolute path and the digest of a stored tensor's file, so that a result alone can find it."""
    try:
        file = (variation_file.parent / stored["file"]).resolve()
        return stored | {"file": str(file), "sha256": stored.get("sha256") or file_digest(file)}
    except (OSError, ValueError) as error:
        raise InvalidVariation(f"{stored['file']!r:.200} cannot be read: {error.args[-1]}") from None


def find_variation_files(sources: Sequence[str]) -> list[Path]:
    """Return the files that `--variations` names: by default those in `./variations`, or the bundled ones."""
    if not sources:
        local = Path("variations")
        sources = [str(local if any(local.glob("*.json")) else bundled_folder("variations"))]
    paths = [_path_of(source) for source in sources]
    if missing := [path for path in paths if not path.exists()]:
        raise UserError(f"{missing[0]}: no such variation file or folder")
    paths = [path / RESULTS_FILE if (path / RESULTS_FILE).is_file() else path for path in paths]
    return files_in(paths, "*.json", "variation files (*.json)")


def _path_of(source: str) -> Path:
    """Return the file or folder that one `--variations` value names."""
    if source == OPINFO:
        return opinfo_file()
    return bundled_folder("variations") / source if source in BUNDLED_SETS else Path(source)


def load_variations(files: Iterable[Path]) -> list[Variation]:
    """Return the distinct variations of these files. A call that two models share is credited to both."""
    return merge(variation for file in files for variation in _variations_in(file))


def _variations_in(file: Path) -> list[Variation]:
    """Return the variations of a variation file, or those stored in a run's results."""
    if file.name != RESULTS_FILE:
        return read_variation_file(file).variations
    try:
        return [result.variation() for result in load_run(file).results]
    except InvalidVariation as error:
        raise UserError(f"{file}: {error}") from None

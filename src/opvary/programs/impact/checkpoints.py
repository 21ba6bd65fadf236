"""Detects weights that a checkpoint did not supply, whichever library loaded it.

transformers, diffusers, timm and `load_state_dict(strict=False)` all leave such weights at their initial
values, and at most log a warning.
"""

import sys
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch

# These base classes load checkpoints without `load_state_dict`.
_PRETRAINED_BASES = {
    "transformers.modeling_utils": "PreTrainedModel",
    "diffusers.models.modeling_utils": "ModelMixin",
}
# Other buffers, such as masks and position tables, are computed, and checkpoints often omit them.
_LEARNED_BUFFERS = ("running_mean", "running_var")


class CheckpointLog:
    """Records the weights that were missing from a checkpoint and that no other checkpoint supplied."""

    def __init__(self) -> None:
        self._initial_values: dict[tuple[torch.nn.Module, str], torch.Tensor] = {}
        self._loaded: set[tuple[torch.nn.Module, str]] = set()

    def record(self, model: torch.nn.Module, missing: Collection[str]) -> None:
        """Note that a checkpoint was loaded into `model`, and lacked the weights named in `missing`."""
        weights = list(_weights(model))
        supplied = {id(tensor) for name, _, tensor in weights if name not in missing}  # covers tied weights
        for _, slot, tensor in weights:
            if id(tensor) in supplied:
                self._loaded.add(slot)
                self._initial_values.pop(slot, None)
            elif slot not in self._loaded and not (tensor.is_meta or torch.nn.parameter.is_lazy(tensor)):
                self._initial_values.setdefault(slot, tensor.detach().clone())

    def unloaded(self, model: torch.nn.Module | None = None) -> dict[str, torch.Tensor]:
        """Return the missing weights that the program has not set since, by their names in `model`."""
        names = {slot: name for name, slot, _ in _weights(model)} if model is not None else {}
        found = {}
        for number, ((module, attribute), initial) in enumerate(self._initial_values.items()):
            tensor = getattr(module, attribute, None)
            if tensor is not None and _has_values(tensor, initial):
                fallback = f"{type(module).__name__}[{number}].{attribute}"
                found[names.get((module, attribute), fallback)] = tensor
        return found


def _has_values(tensor: torch.Tensor, values: torch.Tensor) -> bool:
    """Compare in bfloat16's precision, because the model may have been cast since it was loaded."""
    if tensor.shape != values.shape:
        return False
    return torch.allclose(tensor.detach().float(), values.float(), rtol=2**-7, atol=1e-7, equal_nan=True)


def _weights(model: torch.nn.Module) -> Iterator[tuple[str, tuple[torch.nn.Module, str], torch.Tensor]]:
    """Yield each weight's full name, its module and attribute, and the tensor."""
    for prefix, module in model.named_modules(remove_duplicate=False):
        buffers = [pair for pair in module.named_buffers(recurse=False) if pair[0] in _LEARNED_BUFFERS]
        for attribute, tensor in (*module.named_parameters(recurse=False), *buffers):
            yield f"{prefix}.{attribute}".removeprefix("."), (module, attribute), tensor


@contextmanager
def watch_checkpoints() -> Iterator[CheckpointLog]:
    """Record every checkpoint that is loaded inside the block."""
    log = CheckpointLog()
    with ExitStack() as patches:
        _watch_load_state_dict(log, patches)
        for module_name, class_name in _PRETRAINED_BASES.items():
            if module_name in sys.modules:
                _watch_from_pretrained(getattr(sys.modules[module_name], class_name), log, patches)

        # Importing those libraries takes seconds, so they are patched only if the model imports them.
        def on_subclass(subclass: type, **keywords: Any) -> None:
            super(torch.nn.Module, subclass).__init_subclass__(**keywords)  # type: ignore[misc]
            if _PRETRAINED_BASES.get(subclass.__module__) == subclass.__name__:
                _watch_from_pretrained(subclass, log, patches)

        patches.enter_context(
            mock.patch.object(torch.nn.Module, "__init_subclass__", classmethod(on_subclass))
        )
        yield log


def _watch_load_state_dict(log: CheckpointLog, patches: ExitStack) -> None:
    original = torch.nn.Module.load_state_dict

    def load_state_dict(model: torch.nn.Module, state_dict: Mapping[str, Any], *args: Any, **kw: Any) -> Any:
        try:
            result = original(model, state_dict, *args, **kw)
        except RuntimeError:  # the program may catch this and go on
            shapes = {name: getattr(value, "shape", None) for name, value in state_dict.items()}
            log.record(
                model, {name for name, _, tensor in _weights(model) if shapes.get(name) != tensor.shape}
            )
            raise
        log.record(model, set(result.missing_keys))
        return result

    patches.enter_context(mock.patch.object(torch.nn.Module, "load_state_dict", load_state_dict))


def _watch_from_pretrained(base: Any, log: CheckpointLog, patches: ExitStack) -> None:
    original = base.from_pretrained.__func__

    def from_pretrained(cls: type, *args: Any, output_loading_info: bool = False, **keywords: Any) -> Any:
        model, info = original(cls, *args, output_loading_info=True, **keywords)
        mismatched = (key if isinstance(key, str) else key[0] for key in info["mismatched_keys"])
        log.record(model, {*info["missing_keys"], *mismatched})
        return (model, info) if output_loading_info else model

    patches.enter_context(mock.patch.object(base, "from_pretrained", classmethod(from_pretrained)))

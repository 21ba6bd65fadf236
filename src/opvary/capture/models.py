"""Models that are ready to be called: from a function in a Python file, from torchvision or from timm."""

import difflib
import importlib
import importlib.util
import inspect
import shlex
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from opvary.capture.dispatch import TensorMetadata
from opvary.capture.options import InputSize
from opvary.capture.shape_only import ShapeOnlyTensor
from opvary.data.tensor import Values
from opvary.errors import UserError
from opvary.inputs.build import torch_dtype
from opvary.inputs.generator import generate

Arguments = tuple[Sequence[Any], dict[str, Any]]

_DEFAULT_IMAGE = InputSize((1, 3, 224, 224))
# By torchvision's model family. Any other family takes `_DEFAULT_IMAGE`.
_DEFAULT_INPUTS = {
    "detection": [InputSize((1, 3, 480, 640))],
    "segmentation": [InputSize((1, 3, 520, 520))],
    "video": [InputSize((1, 3, 16, 224, 224))],
    "optical_flow": [InputSize((1, 3, 256, 256))] * 2,
    "inception": [InputSize((1, 3, 299, 299))],
}


@dataclass(frozen=True)
class ModelRequest:
    """The model to build, and the options that affect how it is built."""

    name: str
    weights: str
    train: bool
    settings: dict[str, Any]

    def tensor(self, size: InputSize, dtype: str = "float32", high: int = 2) -> torch.Tensor:
        """Return a seeded input: floats in [0, 1), which suits images, or integers below `high`."""
        tensor_dtype = torch_dtype(size.dtype or dtype)
        if tensor_dtype.is_floating_point and self.weights == "none":
            return ShapeOnlyTensor(
                TensorMetadata.of(torch.empty(size.shape, dtype=tensor_dtype, device="meta"))
            )
        upper_bound = 1 if tensor_dtype.is_floating_point or tensor_dtype == torch.bool else high
        return generate(Values("uniform", (0, upper_bound)), size.shape, tensor_dtype, f"input/{size}")


@dataclass(frozen=True)
class CallableModel:
    """A built model, with the functions that make its inputs and name its outputs."""

    model: Callable[..., Any]
    arguments: Callable[[Sequence[InputSize]], Arguments]  # given no sizes, it uses the model's defaults
    libraries: tuple[str, ...] = ()  # whose versions go in the file's header
    # The keywords of the next step of generation, from those of the last one and its output.
    next_step: Callable[[dict[str, Any], Any], dict[str, Any]] | None = None
    classifies: bool = False  # whether the outputs may be class scores
    # The model's own preprocessing, of a PIL image and of a text.
    from_image: Callable[[Any], Arguments] | None = None
    from_text: Callable[[str], Arguments] | None = None
    name_of: Callable[[int], str | None] = lambda _: None  # the text of a class or token index
    text_of: Callable[[list[int]], str | None] = lambda _: None  # the text of generated tokens


def import_library(name: str, extra: str) -> Any:
    """Import an optional library, or raise a `UserError` that says how to install it."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        # Name this Python, because the pip on PATH may belong to another environment.
        command = shlex.join([sys.executable, "-m", "pip", "install", name.partition(".")[0]])
        raise UserError(
            f"this model needs {name} ({error}), which is part of opvary's `{extra}` extra. Run: {command}"
        ) from None


def unknown_model(source: str, name: str, known: Iterable[str]) -> UserError:
    """Return the error for a model that a library lacks, suggesting similar names."""
    close = difflib.get_close_matches(name, list(known), n=3)
    hint = f"; did you mean {', '.join(close)}?" if close else ""
    return UserError(f"{source} has no model {name!r}{hint}")


def find_function(path: Path, name: str) -> Callable[..., Any]:
    """Import the file and return its function `name`. The caller puts the file's folder on `sys.path`."""
    if not path.is_file():
        raise UserError(f"{path}: no such file")
    # A second import would define the file's custom ops twice.
    module_name = f"opvary_model_{path.stem}"
    module = sys.modules.get(module_name)
    stamp = (path.resolve(), path.read_bytes())
    if module is None or getattr(module, "__stamp__", None) != stamp:
        spec = importlib.util.spec_from_file_location(module_name, path)
        assert spec is not None and spec.loader is not None
        module = sys.modules[module_name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        vars(module)["__stamp__"] = stamp
    function = getattr(module, name, None)
    if not callable(function):
        defined = [
            key for key, value in vars(module).items() if getattr(value, "__module__", "") == module_name
        ]
        raise UserError(f"{path} has no function {name!r}; it defines {', '.join(defined) or 'none'}")
    return function


def from_function(function: Callable[..., Any], request: ModelRequest) -> CallableModel:
    """Build a model from a user's function.

    The function returns a model, or a model and its inputs, or else is itself the code to record.
    """
    model = function if isinstance(function, torch.nn.Module) else partial(function, **request.settings)
    example: Any = None
    if not isinstance(function, torch.nn.Module) and not _needs_arguments(model):
        returned = model()
        if isinstance(returned, tuple | list) and len(returned) > 1 and callable(returned[0]):
            model = returned[0]
            example = returned[1] if len(returned) == 2 else returned[1:]
        elif callable(returned):
            model = returned

    def arguments(sizes: Sequence[InputSize]) -> Arguments:
        if sizes:
            return [request.tensor(size) for size in sizes], {}
        if example is not None:
            return as_arguments(example)
        if _needs_arguments(model.forward if isinstance(model, torch.nn.Module) else model):
            raise UserError(f"{request.name} needs inputs: give --input, or return (model, inputs)")
        return (), {}

    return CallableModel(model, arguments)


def as_arguments(example: Any) -> Arguments:
    """Return example inputs as `(args, kwargs)`. They may be a mapping, a sequence or a single value."""
    if isinstance(example, Mapping):
        return (), dict(example)
    if isinstance(example, tuple | list):
        return example, {}
    return (example,), {}


def _needs_arguments(function: Callable[..., Any]) -> bool:
    try:
        inspect.signature(function).bind()
    except TypeError:
        return True
    except ValueError:  # it has no signature to look at
        pass
    return False


def from_torchvision(request: ModelRequest) -> CallableModel:
    """Build the model that `torchvision:NAME` names."""
    models = import_library("torchvision.models", "vision")
    if request.name.lower() not in models.list_models():
        raise unknown_model("torchvision", request.name, models.list_models())
    builder = models.get_model_builder(request.name)
    family = builder.__module__.split(".")[2]
    keywords: dict[str, Any] = {"weights": "DEFAULT" if request.weights == "pretrained" else None}
    if family in ("detection", "segmentation"):
        keywords["weights_backbone"] = None  # the default would download weights
    if family in ("googlenet", "inception") and request.weights != "pretrained":
        keywords["init_weights"] = False

    def arguments(sizes: Sequence[InputSize]) -> Arguments:
        tensors = [request.tensor(size) for size in sizes or _DEFAULT_INPUTS.get(family, [_DEFAULT_IMAGE])]
        if family != "detection":
            return [tensor[None] if tensor.dim() == 3 else tensor for tensor in tensors], {}
        images = [image for tensor in tensors for image in (tensor if tensor.dim() == 4 else [tensor])]
        return [images, [_detection_target(image) for image in images] if request.train else None], {}

    classifies = family not in ("detection", "optical_flow")
    published = models.get_model_weights(request.name).DEFAULT

    def from_image(image: Any) -> Arguments:
        tensor = published.transforms()(image)
        return [[tensor] if family == "detection" else tensor[None]], {}

    return CallableModel(
        builder(**keywords | request.settings),
        arguments,
        ("torchvision",),
        classifies=classifies,
        from_image=None if family in ("video", "optical_flow") else from_image,
        name_of=dict(enumerate(published.meta.get("categories", ()) if keywords["weights"] else ())).get,
    )


def _detection_target(image: torch.Tensor) -> dict[str, torch.Tensor]:
    """Return two labelled boxes, which a detection model needs in order to train on the image."""
    height, width = image.shape[-2:]
    corners = torch.tensor([[0.1, 0.1, 0.5, 0.6], [0.4, 0.3, 0.9, 0.8]])
    return {
        "boxes": corners * torch.tensor([width, height, width, height]),
        "labels": torch.ones(2, dtype=torch.int64),
        "masks": torch.ones(2, height, width, dtype=torch.uint8),
    }


def from_timm(request: ModelRequest) -> CallableModel:
    """Build the model that `timm:NAME` names."""
    timm = import_library("timm", "vision")
    if not timm.is_model(request.name):
        raise unknown_model("timm", request.name, timm.list_models())
    model = timm.create_model(request.name, pretrained=request.weights == "pretrained", **request.settings)
    default_size = InputSize((1, *model.pretrained_cfg["input_size"]))

    def arguments(sizes: Sequence[InputSize]) -> Arguments:
        tensors = [request.tensor(size) for size in sizes or [default_size]]
        return [tensor[None] if tensor.dim() == 3 else tensor for tensor in tensors], {}

    def from_image(image: Any) -> Arguments:
        transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
        return [transform(image)[None]], {}

    def name_of(index: int) -> str | None:
        subset = timm.data.infer_imagenet_subset(model) if request.weights == "pretrained" else None
        if not subset:
            return None
        return timm.data.ImageNetInfo(subset).index_to_description(index).partition(",")[0]

    return CallableModel(model, arguments, ("timm",), classifies=True, from_image=from_image, name_of=name_of)

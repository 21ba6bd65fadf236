"""Models from torchvision and timm."""

from collections.abc import Sequence
from typing import Any

import torch

from opvary.capture.options import Input
from opvary.capture.subject import Arguments, Request, Subject, library, unknown_model

_IMAGE = Input((1, 3, 224, 224))
_USUAL_INPUTS = {
    "detection": [Input((1, 3, 480, 640))],
    "segmentation": [Input((1, 3, 520, 520))],
    "video": [Input((1, 3, 16, 224, 224))],
    "optical_flow": [Input((1, 3, 256, 256))] * 2,
    "inception": [Input((1, 3, 299, 299))],
}


def from_torchvision(request: Request) -> Subject:
    models = library("torchvision.models", "vision")
    if request.name.lower() not in models.list_models():
        raise unknown_model("torchvision", request.name, models.list_models())
    builder = models.get_model_builder(request.name)
    family = builder.__module__.split(".")[2]
    keywords: dict[str, Any] = {"weights": "DEFAULT" if request.weights == "pretrained" else None}
    if family in ("detection", "segmentation"):
        keywords["weights_backbone"] = None  # or it is downloaded
    if family in ("googlenet", "inception") and request.weights != "pretrained":
        keywords["init_weights"] = False

    def arguments(sizes: Sequence[Input]) -> Arguments:
        tensors = [request.tensor(size) for size in sizes or _USUAL_INPUTS.get(family, [_IMAGE])]
        if family != "detection":
            return [tensor[None] if tensor.dim() == 3 else tensor for tensor in tensors], {}
        images = [image for tensor in tensors for image in (tensor if tensor.dim() == 4 else [tensor])]
        return [images, [_target(image) for image in images] if request.train else None], {}

    classifies = family not in ("detection", "optical_flow")
    published = models.get_model_weights(request.name).DEFAULT

    def from_image(image: Any) -> Arguments:
        tensor = published.transforms()(image)
        return [[tensor] if family == "detection" else tensor[None]], {}

    return Subject(
        builder(**keywords | request.settings),
        arguments,
        ("torchvision",),
        classifies=classifies,
        from_image=None if family in ("video", "optical_flow") else from_image,
        name_of=dict(enumerate(published.meta.get("categories", ()) if keywords["weights"] else ())).get,
    )


def _target(image: torch.Tensor) -> dict[str, torch.Tensor]:
    height, width = image.shape[-2:]
    corners = torch.tensor([[0.1, 0.1, 0.5, 0.6], [0.4, 0.3, 0.9, 0.8]])
    return {
        "boxes": corners * torch.tensor([width, height, width, height]),
        "labels": torch.ones(2, dtype=torch.int64),
        "masks": torch.ones(2, height, width, dtype=torch.uint8),
    }


def from_timm(request: Request) -> Subject:
    timm = library("timm", "vision")
    if not timm.is_model(request.name):
        raise unknown_model("timm", request.name, timm.list_models())
    model = timm.create_model(request.name, pretrained=request.weights == "pretrained", **request.settings)
    usual = Input((1, *model.pretrained_cfg["input_size"]))

    def arguments(sizes: Sequence[Input]) -> Arguments:
        tensors = [request.tensor(size) for size in sizes or [usual]]
        return [tensor[None] if tensor.dim() == 3 else tensor for tensor in tensors], {}

    def from_image(image: Any) -> Arguments:
        transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
        return [transform(image)[None]], {}

    def name_of(index: int) -> str | None:
        subset = timm.data.infer_imagenet_subset(model) if request.weights == "pretrained" else None
        return subset and timm.data.ImageNetInfo(subset).index_to_description(index).partition(",")[0]

    return Subject(model, arguments, ("timm",), classifies=True, from_image=from_image, name_of=name_of)

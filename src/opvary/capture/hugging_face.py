"""Models from transformers, built from a config. Code in a model's repository is never run."""

import inspect
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

from opvary.capture.models import Arguments, CallableModel, ModelRequest, import_library, unknown_model
from opvary.capture.options import InputSize
from opvary.errors import UserError

# A config that names no architecture gets the first of these heads that its type has.
_HEADS = (
    "SEQ_TO_SEQ_CAUSAL_LM",
    "SPEECH_SEQ_2_SEQ",
    "CTC",
    "MASKED_LM",
    "CAUSAL_LM",
    "OBJECT_DETECTION",
    "SEMANTIC_SEGMENTATION",
    "DEPTH_ESTIMATION",
    "ZERO_SHOT_IMAGE_CLASSIFICATION",
    "IMAGE_CLASSIFICATION",
    "AUDIO_CLASSIFICATION",
    "IMAGE_TEXT_TO_TEXT",
)
_DEFAULT_TOKENS = 32
_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")


def from_hugging_face(request: ModelRequest) -> CallableModel:
    """Build the transformers model that `hf:NAME` names."""
    transformers = import_library("transformers", "hf")
    config = _load_config(transformers, request)
    model_class = _model_class(transformers, config)
    # The eager implementation runs the experts one by one, as plain matrix products.
    experts = {"experts_implementation": "eager"} if hasattr(config, "_experts_implementation") else {}
    if request.weights == "pretrained":
        model = model_class.from_pretrained(
            request.name, config=config, use_safetensors=True, dtype=torch.float32, **experts
        )
    else:
        model = model_class._from_config(config, dtype=torch.float32, **experts)
    parameters = inspect.signature(model.forward).parameters
    default_shapes = _default_input_shapes(model, parameters)
    vocabulary = getattr(config.get_text_config(), "vocab_size", None) or 2

    def arguments(sizes: Sequence[InputSize]) -> Arguments:
        if len(sizes) > len(default_shapes):
            raise UserError(
                f"--input gives {len(sizes)} sizes, but this model takes {', '.join(default_shapes)}"
            )
        batch = sizes[0].shape[0] if sizes else 1
        chosen = {name: InputSize((batch, *shape)) for name, shape in default_shapes.items()}
        keywords: dict[str, Any] = {
            name: request.tensor(size, "int64" if name.endswith("_ids") else "float32", vocabulary)
            for name, size in (chosen | dict(zip(default_shapes, sizes, strict=False))).items()
        }
        if "input_ids" in keywords and "attention_mask" in parameters:
            keywords["attention_mask"] = torch.ones_like(keywords["input_ids"])
        tokens = keywords.get("decoder_input_ids", keywords.get("input_ids"))
        predicts_tokens = model.get_output_embeddings() is not None
        if request.train and predicts_tokens and tokens is not None and "labels" in parameters:
            keywords["labels"] = tokens
        if "use_cache" in parameters:
            keywords["use_cache"] = not request.train
        return (), keywords

    # A recurrent model takes no attention mask.
    has_attention = hasattr(config.get_text_config(), "num_attention_heads")
    next_step = partial(_next_step, has_attention=has_attention) if model.can_generate() else None

    @cache
    def load_preprocessor(class_name: str) -> Any:
        return getattr(transformers, class_name).from_pretrained(request.name, trust_remote_code=False)

    def preprocess(class_name: str, example: Any) -> Arguments:
        keywords = {
            name: tensor
            for name, tensor in load_preprocessor(class_name)(example, return_tensors="pt").items()
            if name in parameters
        }
        if "decoder_input_ids" in default_shapes:
            keywords["decoder_input_ids"] = torch.tensor([[config.decoder_start_token_id]])
        return (), keywords | ({"use_cache": True} if "use_cache" in parameters else {})

    def text_of(tokens: list[int]) -> str | None:
        has_preprocessor = load_preprocessor.cache_info().currsize > 0
        return load_preprocessor("AutoTokenizer").decode(tokens) if has_preprocessor else None

    def name_of(index: int) -> str | None:
        if model.get_output_embeddings() is not None:
            return text_of([index])
        return config.id2label.get(index) if "Classification" in model_class.__name__ else None

    needed = default_shapes.keys() - {"decoder_input_ids"}
    return CallableModel(
        model,
        arguments,
        ("transformers",),
        next_step,
        classifies=True,
        from_image=partial(preprocess, "AutoImageProcessor") if needed == {"pixel_values"} else None,
        from_text=partial(preprocess, "AutoTokenizer") if needed == {"input_ids"} else None,
        name_of=name_of,
        text_of=text_of,
    )


def _load_config(transformers: Any, request: ModelRequest) -> Any:
    """Return the config of a model type, a hub id or a folder, with the `--set` fields applied."""
    name = request.name
    if name in transformers.CONFIG_MAPPING and not Path(name, "config.json").is_file():
        if request.weights == "pretrained":
            raise UserError(f"hf:{name} is a type of model, and has no weights; give a hub id or a folder")
        config = transformers.CONFIG_MAPPING[name](**request.settings)
        reference_config = transformers.CONFIG_MAPPING[name]() if request.settings else config
    elif "/" not in name and not Path(name).exists():
        error = unknown_model("transformers", name, transformers.CONFIG_MAPPING.keys())
        raise UserError(f"{error} (a hub id is written OWNER/NAME)")
    elif name.startswith((".", "/", "~")) and not Path(name).exists():
        raise UserError(f"{name}: no such folder")
    else:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False, **request.settings)
        reference_config = config
    fields = inspect.signature(type(reference_config)).parameters
    for key in request.settings:
        if (
            not hasattr(reference_config, key)
            and not hasattr(reference_config, f"_{key}")
            and key not in fields
        ):
            raise UserError(f"--set {key}: {type(config).__name__} has no such field")
    return config


def _model_class(transformers: Any, config: Any) -> Any:
    """Return the class that the config names, or else the first of `_HEADS` that its type has."""
    names = list(config.architectures or [])
    for table in (*(f"MODEL_FOR_{head}_MAPPING_NAMES" for head in _HEADS), "MODEL_MAPPING_NAMES"):
        listed = getattr(transformers.models.auto.modeling_auto, table, {}).get(config.model_type, ())
        names += [listed] if isinstance(listed, str) else listed
    for name in names:
        candidate = getattr(transformers, name, None)
        if isinstance(candidate, type) and issubclass(candidate, transformers.PreTrainedModel):
            return candidate
    raise UserError(f"transformers has no model class for the type {config.model_type!r}")


def _default_input_shapes(model: Any, parameters: Any) -> dict[str, tuple[int, ...]]:
    """Return the shape of each required input without its batch size, in the order of `--input`."""
    config = model.config
    vision = getattr(config, "vision_config", None) or getattr(config, "encoder", None) or config
    side = getattr(vision, "image_size", None) or 224
    image = (getattr(vision, "num_channels", 3), *(side if isinstance(side, list | tuple) else (side, side)))
    mels = getattr(config, "num_mel_bins", 80)
    shapes = {
        "input_ids": (_DEFAULT_TOKENS,),
        "pixel_values": (config.num_frames, *image) if hasattr(config, "num_frames") else image,
        "input_values": (config.max_length, mels) if hasattr(config, "time_stride") else (16000,),
        "input_features": (mels, 2 * getattr(config, "max_source_positions", 1500)),
    }
    names = [model.main_input_name]
    if {"input_ids", "pixel_values"} <= parameters.keys() and not model.can_generate():
        names = ["input_ids", "pixel_values"]
    if names[0] not in shapes:
        raise UserError(f"opvary cannot generate the input {names[0]!r}; supply it from FILE.py:FUNCTION")
    default_shapes = {name: shapes[name] for name in names}
    if config.is_encoder_decoder and "decoder_input_ids" in parameters:
        default_shapes["decoder_input_ids"] = (_DEFAULT_TOKENS // 4,)
    return default_shapes


def _next_step(previous: dict[str, Any], output: Any, *, has_attention: bool) -> dict[str, Any]:
    """Return the keywords that decode one more token, given the previous step's keywords and output."""
    caches = {name: value for name, value in output.items() if name in _CACHE_NAMES}
    if not caches:
        raise UserError("--decode: this model returns no cache")
    keywords = {"use_cache": True, **caches}
    token, mask = output.logits[:, -1:].argmax(-1), previous.get("attention_mask")
    if "decoder_input_ids" in previous:
        keywords |= {"decoder_input_ids": token, "encoder_outputs": (output.encoder_last_hidden_state,)}
    else:
        keywords["input_ids"] = token
        mask = torch.cat([mask, mask[:, :1]], 1) if mask is not None and has_attention else None
    return keywords if mask is None else keywords | {"attention_mask": mask}

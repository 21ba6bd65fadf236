"""The zoo's models. Each is what would follow `opvary capture`, or a function in `zoo_models`."""

import argparse
import re
from dataclasses import replace
from functools import partial

from opvary.capture import zoo_models
from opvary.capture.drive import capture_source, capture_spec, make_request
from opvary.capture.options import add_capture_options
from opvary.capture.thinning import without_long_loops
from opvary.capture.user_code import from_function
from opvary.formats.variation_file import VariationFile
from opvary.groups import grouped

_TABLE = """
# Classifiers
torchvision:alexnet
torchvision:vgg11_bn
torchvision:resnet50
torchvision:resnext50_32x4d
torchvision:densenet121
torchvision:googlenet
torchvision:inception_v3
torchvision:squeezenet1_1
torchvision:shufflenet_v2_x1_0
torchvision:mobilenet_v2
torchvision:mobilenet_v3_large
torchvision:mnasnet1_0
torchvision:efficientnet_b0
torchvision:efficientnet_v2_s
torchvision:regnet_y_400mf
torchvision:convnext_tiny
torchvision:vit_b_16
torchvision:swin_v2_t
torchvision:maxvit_t
timm:beit_base_patch16_224
timm:cait_xxs24_224
timm:coat_lite_tiny
timm:convnextv2_atto
timm:crossvit_tiny_240
timm:davit_tiny
timm:dm_nfnet_f0
timm:dpn68
timm:eca_botnext26ts_256
timm:edgenext_xx_small
timm:efficientformerv2_s0
timm:efficientvit_b0
timm:eva02_tiny_patch14_224
timm:fastvit_t8
timm:focalnet_tiny_srf
timm:ghostnetv2_100
timm:gmlp_s16_224
timm:halonet26t
timm:hiera_tiny_224
timm:hrnet_w18_small
timm:lambda_resnet26t
timm:levit_128s
timm:mixer_b16_224
timm:mixnet_s
timm:mobilenetv4_conv_small
timm:mobilevit_xs
timm:poolformer_s12
timm:pvt_v2_b0
timm:res2net50_26w_4s
timm:resnest14d
timm:resnetv2_50x1_bit
timm:tf_efficientnet_lite0
timm:volo_d1_224
timm:xception41
timm:xcit_nano_12_p16_224
hf:dinov2
# Detection, segmentation, depth, flow and video
torchvision:ssd300_vgg16 --name ssd300_vgg16_full
torchvision:ssdlite320_mobilenet_v3_large
torchvision:retinanet_resnet50_fpn --set min_size=480
torchvision:fcos_resnet50_fpn --set min_size=384
torchvision:fasterrcnn_mobilenet_v3_large_320_fpn
torchvision:maskrcnn_resnet50_fpn --set min_size=320 --set box_detections_per_img=8
hf:deformable_detr --input 1x3x256x256
hf:mask2former --input 1x3x256x256
hf:sam
hf:depth_anything
hf:yolos
hf:detr --input 1x3x384x512
hf:rt_detr --input 1x3x320x320
torchvision:deeplabv3_mobilenet_v3_large
torchvision:fcn_resnet50 --input 1x3x256x256
torchvision:lraspp_mobilenet_v3_large --input 1x3x384x512
hf:segformer --input 1x3x512x512
hf:glpn
hf:dpt
hf:swin2sr
torchvision:raft_small
torchvision:r2plus1d_18 --input 1x3x8x112x112
torchvision:s3d
hf:videomae
zoo:unet
# Text encoders, and text with images
hf:bert --input 1x128
hf:distilbert --input 1x384
hf:roberta --input 2x64
hf:albert
hf:electra
hf:deberta-v2
hf:mpnet
hf:modernbert
hf:mobilebert
hf:convbert
hf:squeezebert
hf:roformer
hf:longformer --input 1x512
hf:fnet
hf:xlnet
hf:funnel
hf:nystromformer
hf:clip --input 2x77
hf:siglip --input 2x64
# Language models: a prompt, then one step with the cache
hf:gpt2 --decode
hf:gpt_neox --decode
hf:gptj --decode
hf:opt --decode
hf:bloom --decode --set hidden_size=1024 --set n_head=16 --set n_layer=24
hf:falcon --decode
hf:mpt --decode
hf:llama --decode --input 1x128
hf:mistral --decode
hf:qwen2 --decode --set hidden_size=896 --set intermediate_size=4864 --set num_attention_heads=14 \
    --set num_key_value_heads=2 --set num_hidden_layers=24
hf:qwen3 --decode --input 1x64 --set hidden_size=1024 --set intermediate_size=3072 \
    --set num_attention_heads=16 --set num_key_value_heads=8 --set num_hidden_layers=28
hf:gemma2 --decode --set attn_implementation=eager
hf:gemma3_text --decode --input 1x48
hf:phi --decode
hf:phi3 --decode
hf:olmo2 --decode --input 1x24
hf:smollm3 --decode --input 4x16
hf:starcoder2 --decode
hf:cohere --decode
hf:mamba --decode --input 1x8
hf:recurrent_gemma --input 1x8
hf:rwkv --decode --input 1x4
hf:lfm2 --decode
hf:t5 --decode
hf:bart --decode
# Mixtures of experts
hf:mixtral --decode
hf:qwen3_moe --decode --input 1x8
hf:gpt_oss --decode --input 1x8
hf:deepseek_v3 --decode --input 1x4
hf:qwen3_next --decode --input 1x2
hf:switch_transformers
# Speech and audio
hf:whisper --decode
hf:wav2vec2
hf:wavlm --input 1x32000
hf:wav2vec2-conformer --input 1x24000 --set vocab_size=32
hf:audio-spectrogram-transformer
hf:moonshine
hf:speech_to_text --input 1x200x80
hf:encodec --input 1x1x8000
zoo:vocoder
zoo:speech_lstm
# Diffusion
zoo:stable_diffusion_unet
zoo:stable_diffusion_vae
zoo:ddpm_unet
zoo:dit
zoo:flux
# Others
zoo:recommender
zoo:graph_attention
zoo:token_sampling
# Training steps
torchvision:resnet18 --train --input 2x3x224x224
torchvision:mobilenet_v3_small --train --input 2x3x224x224
torchvision:squeezenet1_0 --train
torchvision:ssdlite320_mobilenet_v3_large --train --input 2x3x320x320
torchvision:fcos_resnet50_fpn --train --set min_size=256
torchvision:lraspp_mobilenet_v3_large --train --input 2x3x128x128
timm:vit_tiny_patch16_224 --train --optimizer adamw
timm:convnext_atto --train
hf:bert --train --optimizer adamw --input 2x32
hf:gpt2 --train --optimizer adamw --input 1x64
hf:t5 --train
hf:whisper --train
hf:llama --train --set hidden_size=576 --set intermediate_size=1536 --set num_attention_heads=9 \
    --set num_key_value_heads=3 --set num_hidden_layers=30
zoo:unet --train
zoo:ddpm_unet --train
zoo:gan --train
zoo:variational_autoencoder --train --optimizer adamw
zoo:policy_gradient --train
# Decomposed to core ATen
torchvision:swin_t --decompose
timm:mobilenetv3_small_050 --decompose
hf:distilbert --decompose
"""


def _options(line: str) -> tuple[str, argparse.Namespace]:
    parser = argparse.ArgumentParser()
    add_capture_options(parser)
    spec, *words = line.split()
    options = parser.parse_args(words)
    suffix = ("_train" if options.train else "") + ("_core" if options.decompose else "")
    options.model_name = options.model_name or spec.partition(":")[2].replace("-", "_") + suffix
    return spec, options


_LINES = [" ".join(line.split()) for line in _TABLE.splitlines() if line and not line.startswith("#")]
ENTRIES = {_options(line)[1].model_name: line for line in _LINES}


def capture_entry(name: str) -> VariationFile:
    spec, options = _options(ENTRIES[name])
    if spec.startswith("zoo:"):
        build = partial(from_function, getattr(zoo_models, spec.removeprefix("zoo:")))
        request = make_request(spec, options, "none")
        file = capture_source(build, request, options, "bfloat16", source=spec, name=name)
    else:
        file = capture_spec(spec, options, "bfloat16")
    variations = without_long_loops(file.variations)
    return replace(file, variations=[replace(v, modules=_by_pattern(v.modules)) for v in variations])


def _by_pattern(modules: dict[str, int]) -> dict[str, int]:
    """`layers.*.mlp` for `layers.0.mlp` and `layers.1.mlp`, which keeps the files small."""
    patterns = {}
    for names in grouped(modules, lambda name: re.sub(r"\d+", "*", name)).values():
        columns = zip(*(re.split(r"(\d+)", name) for name in names), strict=True)
        pattern = "".join(column[0] if len(set(column)) == 1 else "*" for column in columns)
        patterns[pattern] = sum(modules[name] for name in names)
    return patterns

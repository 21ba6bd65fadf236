"""The first two layers of SmolLM2-135M, ported to ttnn by hand, with Hugging Face's module as the reference.

opvary check ttnn:examples/ttnn/smollm2.py:run --target sim

It needs `transformers`, and downloads the model (270 MB).
"""

import torch
import ttnn
from transformers import AutoModel, AutoTokenizer, logging

NAME, LAYERS = "HuggingFaceTB/SmolLM2-135M-Instruct", 2
PROMPT = "A port is right when it agrees with its reference."


def upload(values, device):
    return ttnn.from_torch(values, dtype=ttnn.bfloat16, layout=ttnn.TILE_LAYOUT, device=device)


def rotary_tables(length, width, base):
    angles = torch.outer(torch.arange(length), base ** -(torch.arange(0, width, 2) / width)).repeat(1, 2)
    return angles.cos()[None, None], angles.sin()[None, None]


def rotate(x, cos, sin):
    half = x.shape[-1] // 2
    turned = ttnn.concat([ttnn.neg(x[:, :, :, half:]), x[:, :, :, :half]], dim=-1)
    along = ttnn.multiply(x, cos)
    across = ttnn.multiply(turned, sin)
    return ttnn.add(along, across)


def norm(x, module, device):
    return ttnn.rms_norm(x, weight=upload(module.weight[None], device), epsilon=module.variance_epsilon)


def attention(x, module, tables, device):
    config = module.config
    fused = torch.cat([module.q_proj.weight, module.k_proj.weight, module.v_proj.weight])
    q, k, v = ttnn.experimental.nlp_create_qkv_heads(
        ttnn.linear(x, upload(fused.T, device)),
        num_heads=config.num_attention_heads,
        num_kv_heads=config.num_key_value_heads,
        transpose_k_heads=False,
    )
    q, k = rotate(q, *tables), rotate(k, *tables)
    heads = ttnn.transformer.scaled_dot_product_attention(q, k, v, is_causal=True)
    return ttnn.linear(ttnn.experimental.nlp_concat_heads(heads), upload(module.o_proj.weight.T, device))


def mlp(x, module, device):
    gate = ttnn.linear(x, upload(module.gate_proj.weight.T, device))
    up = ttnn.linear(x, upload(module.up_proj.weight.T, device))
    hidden = ttnn.multiply(ttnn.silu(gate), up)
    return ttnn.linear(hidden, upload(module.down_proj.weight.T, device))


def port(model, tokens, device):
    base = model.config.rope_parameters["rope_theta"]
    tables = [upload(table, device) for table in rotary_tables(tokens.shape[1], model.config.head_dim, base)]
    x = upload(model.embed_tokens(tokens)[None], device)
    for layer in model.layers:
        x = ttnn.add(x, attention(norm(x, layer.input_layernorm, device), layer.self_attn, tables, device))
        x = ttnn.add(x, mlp(norm(x, layer.post_attention_layernorm, device), layer.mlp, device))
    return ttnn.to_torch(norm(x, model.norm, device))[0]


def run(device):
    logging.set_verbosity_error()  # or it lists the weights of the 28 layers that are left out
    model = AutoModel.from_pretrained(NAME, num_hidden_layers=LAYERS).eval()
    tokens = AutoTokenizer.from_pretrained(NAME)(PROMPT, return_tensors="pt").input_ids
    with torch.no_grad():
        return port(model, tokens, device), model(tokens).last_hidden_state

"""Writes diffusers' weights under the other layouts' names, apart from polytrace's own table."""

import re
from pathlib import Path

import torch

import models

SPEC = Path(__file__).resolve().parents[2] / "examples/sdxl_vae_sharding.json"


def seeded_vae():
    """Norms start as ones and zeros, which would hide a mix-up among them."""
    vae = models.vae()
    with torch.no_grad():
        for name, parameter in vae.named_parameters():
            if "norm" in name:
                parameter.add_(0.2 * torch.randn_like(parameter))
    return vae


def substitute(name, rules):
    for pattern, replacement in rules:
        name = re.sub(pattern, replacement, name)
    return name


OLD_ATTENTION = [("to_q", "query"), ("to_k", "key"), ("to_v", "value"), ("to_out.0", "proj_attn")]
FLUX_2 = [("^quant_conv", r"encoder.\g<0>"), ("^post_quant_conv", r"decoder.\g<0>")]


def original_name(name):
    return substitute(
        name,
        [
            (r"up_blocks\.(\d)", lambda match: f"up.{3 - int(match[1])}"),
            (r"mid_block\.resnets\.(\d)", lambda match: f"mid.block_{int(match[1]) + 1}"),
            ("mid_block.attentions.0", "mid.attn_1"),
            ("down_blocks", "down"),
            ("resnets", "block"),
            (r"samplers\.0", "sample"),
            ("conv_shortcut", "nin_shortcut"),
            ("conv_norm_out", "norm_out"),
            ("group_norm", "norm"),
            ("to_out.0", "proj_out"),
            (r"to_([qkv])", r"\1"),
        ],
    )


def flax_name(name):
    rules = [*OLD_ATTENTION, (r"\.(\d)", r"_\1")]
    return substitute(name, rules).replace("weight", "scale" if "norm" in name else "kernel")


def as_original(weights):
    return {original_name(k): v[..., None, None] if v.dim() == 2 else v for k, v in weights.items()}


def as_flax(weights):
    order = {1: (0,), 2: (1, 0), 4: (2, 3, 1, 0)}
    return {flax_name(k): v.permute(order[v.dim()]).contiguous() for k, v in weights.items()}


def as_whole_pipeline(weights):
    autoencoder = {f"first_stage_model.{k}": v for k, v in as_original(weights).items()}
    return autoencoder | {"model.diffusion_model.out.2.bias": torch.zeros(4)}


LAYOUTS = {"diffusers": dict, "original": as_original, "flax": as_flax}
DIALECTS = {
    "older diffusers": lambda w: {substitute(k, OLD_ATTENTION): v for k, v in w.items()},
    "whole pipeline": as_whole_pipeline,
    "with training state": lambda w: as_original(w) | {"model_ema.decay": torch.tensor(0.99)},
    "flux 2": lambda w: {substitute(k, FLUX_2): v for k, v in as_original(w).items()},
    "wrapped pipeline": lambda w: {"module." + k: v for k, v in as_whole_pipeline(w).items()},
    "flax tree": lambda w: {"params/" + k.replace(".", "/"): v for k, v in as_flax(w).items()},
}

"""The names and files that the examples in the docs take for granted, as small as they can be."""

import gc
import shutil
from pathlib import Path

import diffusers
import safetensors.torch
import torch
from torch.jit._trace import trace

import models
import polytrace
from test_pipelines import text_to_image

CPP = """
#include <polytrace/polytrace.h>
#include <polytrace/torchscript.h>

#include <iostream>

#include "examples/autoencoder.h"
#include "examples/unet.h"

struct ModelImpl : torch::nn::Module {
  at::Tensor forward(const at::Tensor& x) { return mode == "soft" ? x.tanh() : x; }
  std::string mode = "soft";
};
TORCH_MODULE(Model);
"""

CPP_VARIABLES = """
const at::NoGradGuard without_gradients;
example::UNet unet;
example::Autoencoder autoencoder;
Model model;
const at::Tensor latent = at::randn({2, 4, 16, 16});
const at::Tensor timestep = at::scalar_tensor(500, at::kLong);
const at::Tensor text = at::randn({2, 7, 24});
"""


def libtorch_root():
    """In a conda prefix, the package holds only links to the libraries."""
    return (Path(torch.__file__).parent / "lib/libtorch_cpu.so").resolve().parents[1]


def unet():
    """Without attention it is quick at 1200x1256, and takes a text of any width."""
    return diffusers.UNet2DConditionModel(
        sample_size=64,
        block_out_channels=(8, 8, 8),
        down_block_types=("DownBlock2D",) * 3,
        up_block_types=("UpBlock2D",) * 3,
        mid_block_type=None,
        layers_per_block=1,
        norm_num_groups=2,
    ).eval()


def pipeline():
    vae = diffusers.AutoencoderKL(
        block_out_channels=(2,) * 4,
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        layers_per_block=0,
        norm_num_groups=1,
        mid_block_add_attention=False,
    )
    pipe = text_to_image()
    pipe.register_modules(unet=unet(), vae=vae.eval())
    return pipe


def namespace():
    return {
        "__name__": "__main__",
        "torch": torch,
        "polytrace": polytrace,
        "pipe": pipeline(),
        "unet": unet(),
        "vae": models.vae(),
    }


class Denoiser(torch.nn.Module):
    def forward(self, x, t, text):
        return x * t + text.mean()


@torch.no_grad()
def make_files(folder, root):
    vae = models.vae()
    vae.save_pretrained(folder / "sdxl/vae")
    safetensors.torch.save_file(vae.state_dict(), folder / "ae.safetensors")
    lora = {"A": torch.randn(2, 8), "B": torch.randn(32, 2)}
    safetensors.torch.save_file(
        {f"unet.time_embedding.linear_1.lora_{side}.weight": lora[side] for side in lora},
        folder / "ink.safetensors",
    )
    trace(Denoiser(), models.unet_inputs(8, 8)).save(str(folder / "unet.pt"))
    shutil.copytree(root / "examples", folder / "examples")

    cache = shutil.copytree(root / "tests/fixtures/cache-format-1", folder / "cache")
    cache.chmod(0o700)
    model = polytrace.wrap(models.unet(), cache_dir=cache)
    for _ in range(3):
        model(*models.unet_inputs(16, 16))
    del model
    gc.collect()
    return folder

"""Whole diffusers pipelines on narrow seeded models, at odd sizes, against eager."""

import copy
import ctypes
import gc
import os
import random

import diffusers
import peft
import psutil
import pytest
import torch
import transformers

import models
import polytrace
from pairs import Pair, assert_matches

STEPS = 4


class Tokenizer:
    """Gives each character a token, so that no vocabulary is needed."""

    model_max_length = 7

    def tokenize(self, prompt):
        return []

    def __call__(self, prompts, **_):
        prompts = [prompts] if isinstance(prompts, str) else prompts
        ids = [[ord(letter) % 50 for letter in prompt.ljust(7)[:7]] for prompt in prompts]
        return transformers.BatchEncoding({"input_ids": torch.tensor(ids)})


def text_to_image(channels=4):
    unet, vae = models.unet(channels), models.vae()
    unet.register_to_config(sample_size=64)
    config = transformers.CLIPTextConfig(
        vocab_size=50, hidden_size=24, intermediate_size=32, num_hidden_layers=2,
        num_attention_heads=2, bos_token_id=0, eos_token_id=2,
    )  # fmt: skip
    pipe = diffusers.StableDiffusionPipeline(
        vae=vae,
        text_encoder=transformers.CLIPTextModel(config).eval(),
        tokenizer=Tokenizer(),
        unet=unet,
        scheduler=diffusers.DDIMScheduler(steps_offset=1, clip_sample=False),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )
    pipe.set_progress_bar_config(disable=True)
    return pipe


class PipelinePair(Pair):
    def __init__(self, pipe, tolerance=1e-3, **options):
        self.plain, self.wrapped = copy.deepcopy(pipe), polytrace.wrap(pipe, **options)
        self.tolerance, self.seed = tolerance, 0

    def draws(self, settling=1, **request):
        def draw(pipe):
            return pipe("a cat", num_inference_steps=STEPS, output_type="pt", **request).images

        return self.replays_with(draw, settling)

    def derive(self, kind, **components):
        self.plain = kind.from_pipe(self.plain, **copy.deepcopy(components))
        self.wrapped = polytrace.wrap(kind.from_pipe(self.wrapped, **components))
        self.edit(lambda pipe: pipe.set_progress_bar_config(disable=True))


def test_text_to_image_replays_every_part():
    pair = PipelinePair(text_to_image())
    for height, width in [(64, 64), (72, 104), (88, 80)]:
        pair.draws(height=height, width=width)
    assert pair.stats.fallbacks == 0, pair.explanation
    for part in (pair.wrapped.unet, pair.wrapped.vae, pair.wrapped.text_encoder):
        assert polytrace.stats(part).replays >= 3
    assert polytrace.stats(polytrace.unwrap(pair.wrapped)).replays == 0


def test_image_to_image_from_pipe_with_tiling_and_slicing():
    pair = PipelinePair(text_to_image())
    pair.derive(diffusers.StableDiffusionImg2ImgPipeline)
    image = torch.rand(1, 3, 72, 88)
    pair.draws(image=image, strength=0.6)
    pair.edit(lambda pipe: pipe.vae.enable_slicing())
    pair.draws(image=image, strength=0.9, num_images_per_prompt=2)
    pair.edit(lambda pipe: pipe.vae.enable_tiling())
    pair.draws(image=image, strength=0.9)
    assert pair.stats.fallbacks == 0, pair.explanation


@pytest.mark.parametrize("channels", [4, 9])
def test_inpainting(channels):
    pair = PipelinePair(text_to_image(channels))
    pair.derive(diffusers.StableDiffusionInpaintPipeline)
    for height, width in [(64, 64), (88, 72)]:
        image, mask = torch.rand(1, 3, height, width), torch.rand(1, 1, height, width).round()
        pair.draws(image=image, mask_image=mask, height=height, width=width)
    assert pair.stats.fallbacks == 0, pair.explanation


@pytest.mark.parametrize("count", [1, 2])
def test_controlnets_at_changing_scales(count):
    pair = PipelinePair(text_to_image())
    nets = [
        diffusers.ControlNetModel.from_unet(
            pair.plain.unet, conditioning_embedding_out_channels=(4, 4, 8, 8)
        ).eval()
        for _ in range(count)
    ]
    for net in nets:
        for weight in net.parameters():
            weight.add_(torch.randn_like(weight), alpha=0.02)
    each = (lambda value: value) if count == 1 else (lambda value: [value] * count)
    pair.derive(
        diffusers.StableDiffusionControlNetPipeline, controlnet=nets if count > 1 else nets[0]
    )
    image = torch.rand(1, 3, 72, 88)
    first, second = (
        pair.draws(image=each(image), controlnet_conditioning_scale=each(scale))
        for scale in (1.0, 0.3)
    )
    assert not torch.allclose(first, second)
    stats = polytrace.stats(pair.wrapped.controlnet)
    assert stats.graphs == 1 and stats.replays >= 2 * STEPS and pair.stats.fallbacks == 0


def lora_weights(unet, seed, rank=2):
    generator, weights = torch.Generator().manual_seed(seed), {}
    for name, layer in unet.named_modules():
        if name.endswith(("attn1.to_q", "attn2.to_v")):
            shapes = {"A": (rank, layer.in_features), "B": (layer.out_features, rank)}
            for side, shape in shapes.items():
                weights[f"unet.{name}.lora_{side}.weight"] = (
                    torch.randn(shape, generator=generator) / 4
                )
    return weights


def test_an_adapter_through_its_whole_life():
    pair = PipelinePair(text_to_image())
    size = {"height": 72, "width": 80}
    pair.draws(**size)
    for edit in [
        lambda pipe: pipe.load_lora_weights(lora_weights(pipe.unet, 1), adapter_name="ink"),
        lambda pipe: pipe.set_adapters(["ink"], [0.4]),
        lambda pipe: pipe.load_lora_weights(lora_weights(pipe.unet, 2, 3), adapter_name="oil"),
        lambda pipe: pipe.set_adapters(["oil"]),
        lambda pipe: pipe.set_adapters(["ink", "oil"], [0.7, 0.2]),
        lambda pipe: pipe.disable_lora(),
        lambda pipe: pipe.enable_lora(),
        lambda pipe: pipe.fuse_lora(lora_scale=0.8),
        lambda pipe: pipe.unfuse_lora(),
        lambda pipe: pipe.delete_adapters("ink"),
        lambda pipe: pipe.unload_lora_weights(),
    ]:
        pair.edit(edit)
        pair.draws(**size)
        pair.draws(**size, cross_attention_kwargs={"scale": 0.3})
    # No adapter, one adapter and two adapters.
    assert polytrace.stats(pair.wrapped.unet).graphs <= 5, pair.explanation


def ip_adapter_weights(unet):
    projection = {
        "proj.weight": torch.randn(4 * 24, 16), "proj.bias": torch.randn(4 * 24),
        "norm.weight": torch.ones(24), "norm.bias": torch.zeros(24),
    }  # fmt: skip
    attention = {}
    crossing = [name for name in unet.attn_processors if name.endswith("attn2.processor")]
    for index, name in enumerate(crossing):
        shape = unet.get_submodule(name.removesuffix(".processor")).to_k.weight.shape
        for side in "kv":
            attention[f"{2 * index + 1}.to_{side}_ip.weight"] = torch.randn(shape) / 4
    return {"image_proj": projection, "ip_adapter": attention}


def test_ip_adapter_at_changing_scales():
    pair = PipelinePair(text_to_image())
    pair.edit(lambda pipe: pipe.unet._load_ip_adapter_weights([ip_adapter_weights(pipe.unet)]))
    embeds, pictures = [torch.randn(2, 1, 16)], []
    for scale in (1.0, 0.4, 0.0):
        pair.edit(lambda pipe, scale=scale: pipe.set_ip_adapter_scale(scale))
        pictures.append(pair.draws(height=72, width=64, ip_adapter_image_embeds=embeds))
    assert not torch.allclose(pictures[0], pictures[1])
    assert polytrace.stats(pair.wrapped.unet).graphs == 2 and pair.stats.fallbacks == 0


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("exact", [True, False])
def test_half_precision(dtype, exact):
    tolerance = 0 if exact else 10 * torch.finfo(dtype).eps
    pair = PipelinePair(text_to_image().to(dtype=dtype), tolerance=tolerance, exact=exact)
    pair.draws(height=40, width=32)
    assert pair.stats.fallbacks == 0


@pytest.mark.parametrize("hooks_first", [True, False])
def test_offload_hooks(hooks_first):
    import accelerate

    def offload(unet):
        accelerate.hooks.remove_hook_from_module(unet)
        return accelerate.cpu_offload_with_hook(unet, "cpu")[0]

    plain, inputs = models.unet(), models.unet_inputs(9, 12)
    unet = copy.deepcopy(plain)
    unet = polytrace.wrap(offload(unet)) if hooks_first else offload(polytrace.wrap(unet))
    for _ in range(3):
        assert_matches(unet(*inputs), plain(*inputs))
        assert_matches(unet(*inputs), plain(*inputs))
        offload(unet)  # as a pipeline does after each request
    stats = polytrace.stats(unet)
    assert stats.replays >= 3 and stats.fallbacks == 0, polytrace.explain(unet)


def test_weights_offloaded_layer_by_layer_are_still_right():
    import accelerate

    plain, inputs = models.unet(), models.unet_inputs(9, 12)
    unet = polytrace.wrap(accelerate.cpu_offload(copy.deepcopy(plain), "cpu"))
    # How the first call counts depends on what this PyTorch does to make a parameter.
    assert_matches(unet(*inputs), plain(*inputs))
    first = polytrace.stats(unet)
    assert first.fallbacks + first.confirmations == 1
    for _ in range(4):
        assert_matches(unet(*inputs), plain(*inputs))
    stats = polytrace.stats(unet)
    assert stats.partial > 0 and stats.fallbacks + stats.partial == first.fallbacks + 4


def resident_megabytes():
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return psutil.Process(os.getpid()).memory_info().rss / 2**20


def test_soak_with_a_fresh_adapter_and_size_for_each_request():
    unet, numbers, memory = polytrace.wrap(models.unet()), random.Random(0), []
    config = peft.LoraConfig(r=2, target_modules=["to_q", "to_v"], init_lora_weights=False)
    for request in range(200):
        unet.add_adapter(config, adapter_name=f"style{request}")
        latent, _, text = models.unet_inputs(numbers.randint(8, 20), numbers.randint(8, 20))
        for step in range(20):
            noise = unet(latent, torch.tensor(950 - 50 * step), text).sample
        if request % 20 == 19:
            assert_matches(noise, type(unet).forward(unet, latent, torch.tensor(0), text).sample)
            memory.append(resident_megabytes())
        unet.delete_adapters(f"style{request}")
    stats = polytrace.stats(unet)
    assert stats.replays >= 0.9 * 200 * 20 and stats.recordings <= 6
    assert max(memory[5:]) - max(memory[:5]) < 8, memory

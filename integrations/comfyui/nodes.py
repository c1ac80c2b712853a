"""Nodes that wrap a model or an autoencoder, and one that reports on them."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from comfy.ldm.modules import attention
from comfy.patcher_extension import WrappersMP

import polytrace

KEY = "polytrace"
OWN = ("model", "forward", "encode", "decode", "__dict__")  # the rest is the model's


class StandIn(torch.nn.Module):
    """Is wrapped in place of a module that ComfyUI's clones share, which must stay plain."""

    model: Any

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def __getattr__(self, name: str) -> Any:
        return super().__getattr__(name) if name == "model" else getattr(self.model, name)

    def __setattr__(self, name: str, value: Any) -> None:
        is_own = name in OWN or "model" not in vars(self).get("_modules", ())
        super().__setattr__(name, value) if is_own else setattr(self.model, name, value)

    def __delattr__(self, name: str) -> None:
        super().__delattr__(name) if name in OWN else delattr(self.model, name)

    def forward(self, x: Any, *args: Any, **kwargs: Any) -> Any:
        return self.model(x, *args, **kwargs)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.model.state_dict(*args, **kwargs)


class AutoencoderStandIn(StandIn):
    def encode(self, x: Any, *args: Any, **kwargs: Any) -> Any:
        return self.model.encode(x, *args, **kwargs)

    def decode(self, z: Any, *args: Any, **kwargs: Any) -> Any:
        return self.model.decode(z, *args, **kwargs)


def wrapped(kind: type[StandIn], model: Any) -> StandIn:
    """Under the model's own name, which is what reports and the disk cache go by."""
    model = model.model if isinstance(model, StandIn) else model
    stand_in: StandIn = type(type(model).__name__, (kind,), {})(model)
    return polytrace.wrap(stand_in)


def steady_attention(chosen: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """ComfyUI's choice for the CPU asks for free memory in each call, so it cannot be replayed."""
    on_cpu = (args[0] if args else kwargs["q"]).device.type == "cpu"
    return (attention.attention_pytorch if on_cpu else chosen)(*args, **kwargs)


class PolytraceModel:
    CATEGORY = KEY
    DESCRIPTION = "Replays the model with polytrace. Bypass this node to run it plainly."
    FUNCTION = "wrap"
    RETURN_TYPES = ("MODEL",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"model": ("MODEL",)}}

    def wrap(self, model: Any) -> tuple[Any]:
        stand_in = wrapped(StandIn, model.get_model_object("diffusion_model"))

        def apply_model(executor: Any, *args: Any, **kwargs: Any) -> Any:
            base = executor.class_obj
            # A later node may have put another module there.
            stand_in.model = plain = base.diffusion_model
            base.diffusion_model = stand_in
            try:
                return executor(*args, **kwargs)
            finally:
                base.diffusion_model = plain

        clone = model.clone()
        clone.remove_wrappers_with_key(WrappersMP.APPLY_MODEL, KEY)
        clone.add_wrapper_with_key(WrappersMP.APPLY_MODEL, KEY, apply_model)
        clone.set_attachments(KEY, stand_in)
        options = clone.model_options["transformer_options"]
        options.setdefault("optimized_attention_override", steady_attention)
        return (clone,)


class PolytraceVAE:
    CATEGORY = KEY
    DESCRIPTION = "Replays the autoencoder with polytrace. Bypass this node to run it plainly."
    FUNCTION = "wrap"
    RETURN_TYPES = ("VAE",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"vae": ("VAE",)}}

    def wrap(self, vae: Any) -> tuple[Any]:
        vae.throw_exception_if_invalid()
        clone = copy.copy(vae)
        clone.first_stage_model = wrapped(AutoencoderStandIn, vae.first_stage_model)
        return (clone,)


class PolytraceReport:
    CATEGORY = KEY
    DESCRIPTION = "The share of the time that was replayed, and what cost the rest."
    FUNCTION = "report"
    RETURN_TYPES = ("STRING",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        images = ("IMAGE", {"tooltip": "The report is made once these are ready."})
        return {"required": {"images": images}, "optional": {"model": ("MODEL",), "vae": ("VAE",)}}

    def report(self, images: Any, model: Any = None, vae: Any = None) -> tuple[str]:
        parts = [] if model is None else [model.get_attachment(KEY) or model.model]
        parts += [] if vae is None else [vae.first_stage_model]
        return ("".join(map(polytrace.explain, parts)) or "Connect a model or a VAE\n",)


NODE_CLASS_MAPPINGS = {
    node.__name__: node for node in (PolytraceModel, PolytraceVAE, PolytraceReport)
}
NODE_DISPLAY_NAME_MAPPINGS = {
    "PolytraceModel": "Polytrace Model",
    "PolytraceVAE": "Polytrace VAE",
    "PolytraceReport": "Polytrace Report",
}

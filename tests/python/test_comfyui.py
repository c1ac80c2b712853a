"""The nodes in integrations/comfyui, on a stand-in for the few parts of ComfyUI that they use."""

import copy
import importlib.metadata
import importlib.util
import sys
import tomllib
import types
import uuid
from pathlib import Path

import psutil
import pytest
import torch

import models
import polytrace
from pairs import assert_matches, picture

FOLDER = Path(__file__).resolve().parents[2] / "integrations/comfyui"


def attention_pytorch(query):
    return query.softmax(3)


def attention_by_free_memory(query):
    chunks = 1 if psutil.virtual_memory().available > query.nbytes else 2
    return torch.cat([part.softmax(3) for part in query.chunk(chunks, 2)], 2)


class UNetModel(torch.nn.Conv2d):
    dtype = torch.float32

    def forward(self, x, control, transformer_options):
        override = transformer_options.get("optimized_attention_override", lambda f, x: f(x))
        transformer_options["original_shape"] = list(x.shape)
        return override(attention_by_free_memory, super().forward(x)) + control.pop()


class BaseModel(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.diffusion_model = UNetModel(4, 4, 1)

    def __call__(self, x, options):
        return self.diffusion_model(x.to(self.diffusion_model.dtype), [x], options)

    @property
    def class_obj(self):
        return self


class ModelPatcher:
    def __init__(self):
        self.model = BaseModel()
        self.model_options = {"transformer_options": {}}
        self.wrappers, self.attachments = {}, {}

    def clone(self):
        clone = copy.copy(self)
        clone.model_options = copy.deepcopy(self.model_options)
        clone.wrappers, clone.attachments = dict(self.wrappers), dict(self.attachments)
        return clone

    def get_model_object(self, name):
        return getattr(self.model, name)

    def remove_wrappers_with_key(self, kind, key):
        self.wrappers.pop((kind, key), None)

    def add_wrapper_with_key(self, kind, key, wrapper):
        self.wrappers.setdefault((kind, key), wrapper)

    def set_attachments(self, key, attachment):
        self.attachments[key] = attachment

    def get_attachment(self, key):
        return self.attachments.get(key)

    def sample(self, x):
        options = self.model_options["transformer_options"] | {"uuids": [uuid.uuid4()]}
        apply = self.wrappers.get(("apply_model", "polytrace"), lambda model, *rest: model(*rest))
        for _ in range(4):
            x = apply(self.model, x, dict(options))
        return x


@pytest.fixture
def run(monkeypatch):
    """Runs a node as ComfyUI does, by the names that it declares."""
    comfy = {
        "comfy.ldm.modules": {"attention": sys.modules[__name__]},
        "comfy.patcher_extension": {"WrappersMP": types.SimpleNamespace(APPLY_MODEL="apply_model")},
    }
    for name, contents in comfy.items():
        monkeypatch.setitem(sys.modules, name, types.ModuleType(name))
        vars(sys.modules[name]).update(contents)
    spec = importlib.util.spec_from_file_location("custom_node", FOLDER / "__init__.py")
    package = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, spec.name, package)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    spec.loader.exec_module(package)
    assert package.NODE_CLASS_MAPPINGS.keys() == package.NODE_DISPLAY_NAME_MAPPINGS.keys()

    def run_node(name, **inputs):
        node = package.NODE_CLASS_MAPPINGS[name]
        declared = node.INPUT_TYPES()
        assert set(declared["required"]) <= set(inputs) <= set().union(*declared.values())
        (result,) = getattr(node(), node.FUNCTION)(**inputs)
        return result

    return run_node


def test_only_the_clone_is_replayed_at_any_size_and_with_patched_weights(run):
    plain = ModelPatcher()
    module, keys = plain.model.diffusion_model, list(plain.model.state_dict())
    fast = run("PolytraceModel", model=run("PolytraceModel", model=plain)).clone()
    for size in [(8, 8), (7, 9), (8, 8)]:
        module.weight = torch.nn.Parameter(module.weight + 0.1)
        x = picture(*size)
        assert_matches(fast.sample(x), plain.sample(x))
    assert plain.model.diffusion_model is module and list(plain.model.state_dict()) == keys
    assert plain.model_options == {"transformer_options": {}} and not plain.wrappers
    report = run("PolytraceReport", images=x, model=fast)
    assert report.startswith("UNetModel.forward: 9 replays, 2 confirmations, 1 recording, 0 fallb")
    assert "replayed" in report and "not wrapped" in run("PolytraceReport", images=x, model=plain)


def test_an_error_leaves_the_shared_model_plain(run):
    plain = ModelPatcher()
    with pytest.raises(RuntimeError, match="to have 4 channels"):
        run("PolytraceModel", model=plain).sample(torch.ones(1, 3, 8, 8))
    assert type(plain.model.diffusion_model) is UNetModel


def test_an_autoencoder(run):
    module = models.vae()
    plain = types.SimpleNamespace(first_stage_model=module, throw_exception_if_invalid=lambda: None)
    fast, latent = run("PolytraceVAE", vae=run("PolytraceVAE", vae=plain)), picture(3, 5)
    for _ in range(2):
        assert_matches(fast.first_stage_model.decode(latent), module.decode(latent))
    assert plain.first_stage_model is module and "not wrapped" in polytrace.explain(module)
    assert fast.first_stage_model.state_dict().keys() == module.state_dict().keys()
    assert "AutoencoderKL.decode: 1 replay," in run("PolytraceReport", images=latent, vae=fast)


def test_the_package_has_polytraces_version():
    project = tomllib.loads((FOLDER / "pyproject.toml").read_text())["project"]
    assert project["version"] == importlib.metadata.version("polytrace").partition("+")[0]


def test_a_patch_that_assigns_to_the_model_reaches_it(run):
    plain = ModelPatcher()
    stand_in = run("PolytraceModel", model=plain).get_attachment("polytrace")
    stand_in.bias = torch.nn.Parameter(torch.ones(4))
    stand_in.note = 1
    assert plain.model.diffusion_model.bias.sum() == 4 and plain.model.diffusion_model.note == 1
    del stand_in.note
    assert not hasattr(plain.model.diffusion_model, "note")

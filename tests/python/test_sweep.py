"""polytrace.sweep, trace and load."""

import functools

import pytest
import torch
from torch.jit._serialization import load  # PyTorch 2.16 dropped the public names
from torch.jit._trace import trace

import models
import polytrace
from pairs import Net, assert_matches, picture

pytestmark = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")


def image(height, width):
    return picture(height, width)


def flips_when_odd(self, x):
    return x if x.size(2) % 4 == 0 else x.flip(3)


def is_rare(x):
    return x.size(2) % 40 == 37 and x.size(3) % 25 == 19


def test_every_size_is_really_replayed_and_nothing_is_left_behind():
    model = Net(flips_when_odd)
    report = polytrace.sweep(model, image)
    report.assert_ok()
    assert {height % 4 == 0 for height, _ in report.sizes} == {True, False}
    assert "forward" not in vars(model)
    polytrace.sweep(polytrace.wrap(model), image).assert_ok()
    assert polytrace.stats(model).replays == len(report.sizes)


def test_both_sides_of_a_boundary_are_tried():
    report = polytrace.sweep(Net(lambda self, x: -x if x.size(3) > 100 else x), image)
    assert {(8, 100), (8, 101)} <= set(report.sizes)


def test_a_plain_trace_is_wrong_at_the_models_one_size_in_a_thousand():
    model = Net(lambda self, x: -x if is_rare(x) else x)
    report = polytrace.sweep(model, image, subject=trace(model, image(8, 8)))
    assert report.wrong and all(is_rare(image(*size)) for size in report.wrong)
    with pytest.raises(AssertionError, match="At 37x19 it is wrong"):
        report.assert_ok()


def test_a_branch_that_is_planted_in_the_subject_is_found():
    model = Net()
    report = polytrace.sweep(model, image, subject=lambda x: model(x) + (1 if is_rare(x) else 0))
    assert report.wrong and all(is_rare(image(*size)) for size in report.wrong)


def test_a_baked_number_is_found_where_the_model_has_no_branch():
    model = Net(lambda self, x: x / int(x.size(3)))
    assert polytrace.sweep(model, image, subject=trace(model, image(8, 8))).wrong


def test_the_reference_is_eager_even_inside_wrapped_parts():
    inner = polytrace.wrap(Net())
    polytrace.sweep(torch.nn.Sequential(inner), image, [(8, 8), (9, 9)]).assert_ok()
    assert polytrace.stats(inner).replays == 0


def test_a_wrong_replay_is_found():
    def model(x):
        return x * (3 if not hasattr(x.size(2), "node") and x.size(2) == 9 else 2)

    wrapped = polytrace.wrap(model, confirm=False)
    assert polytrace.sweep(wrapped, image, [(8, 8), (9, 8)]).wrong == [(9, 8)]


def test_a_subject_is_blamed_for_its_own_error_and_not_for_the_models():
    def wrong(factor, subject):
        return polytrace.sweep(
            lambda x: (x * factor).sin(), image, [(40, 40)], subject=subject
        ).wrong

    assert not wrong(1500, lambda x: (x.double() * 1500).sin().float())
    assert wrong(1500, lambda x: (x * 1500).sin() + 2e-3)
    assert wrong(1, lambda x: x.sin() + 1.5e-4)
    assert polytrace.sweep(torch.tan, image, [(40, 40)], subject=lambda x: x.tan() + 3e-4).wrong


def test_a_size_that_is_not_replayed_does_not_pass():
    def model(x):
        return x * x.sum().item() if x.size(2) % 2 else x + 1

    assert polytrace.sweep(model, image, [(8, 8), (9, 8), (10, 9)]).not_replayed == [(9, 8)]
    report = polytrace.sweep(model, image)
    assert not report.wrong and not report.crashes and (8, 8) not in report.not_replayed
    # After so many fallbacks the wrapper watches fewer calls, and misses some even sizes too.
    assert {size for size in report.sizes if size[0] % 2} <= set(report.not_replayed)
    with pytest.raises(AssertionError, match="not replayed: the model reads a tensor's values"):
        report.assert_ok()


def test_crashes_are_told_from_sizes_that_the_model_rejects():
    def model(x):
        return x.view(1, 4, x.size(2) // 2, 2, x.size(3)).sum(3)

    report = polytrace.sweep(
        model, image, subject=lambda x: x.view(1, 4, 4, 2, -1).sum(3).view(1, 4, 4, 8)
    )
    assert report.crashes and report.rejected
    assert all(height % 2 for height, _ in report.rejected)
    with pytest.raises(RuntimeError, match="fails at every size"):
        polytrace.sweep(model, image, [(9, 9)])


def test_random_numbers_writes_and_zeros_are_no_difference():
    def model(x, generator):
        noise = torch.randn(x.shape, generator=generator) + torch.rand_like(x)
        return (x.add_(noise) - 2).relu()

    def inputs(height, width):
        return picture(height, width), torch.Generator().manual_seed(1)

    polytrace.sweep(model, inputs).assert_ok()


def test_a_report_over_one_axis_and_over_three():
    def model(x):
        return -x if len(x) == 3 else x

    line = polytrace.sweep(model, lambda batch=1: torch.ones(batch), subject=torch.clone)
    assert line.wrong == [(3,)] and ". . ! ." in str(line)
    cube = polytrace.sweep(model, picture, subject=torch.clone)
    assert {size[2] for size in cube.wrong} == {3} and "the worst over batch" in str(cube)


def test_check_finds_its_own_sizes():
    report = polytrace.check(Net(flips_when_odd), image)
    assert report.wrong == [size for size in report.sizes if size[0] % 4]
    assert "because the trace assumes x.size(2) % 4 == 0" in str(report)
    with pytest.raises(ValueError, match="give sizes"):
        polytrace.check(trace(Net(), picture()), image)


def test_every_form_of_an_export_is_a_subject(tmp_path):
    def model(x, gain, extra):
        return {"sum": flips_when_odd(None, x) * gain + extra["shift"]}

    def inputs(height, width):
        return {"x": picture(height, width), "gain": 2.0, "extra": {"shift": torch.randn(width)}}

    polytrace.export(model, tmp_path / "model.pt", inputs)
    loaded = polytrace.load(tmp_path / "model.pt")
    for subject in (loaded, load(tmp_path / "model.pt"), polytrace.trace(model, inputs)):
        polytrace.sweep(model, inputs, subject=subject).assert_ok()
    assert polytrace.stats(loaded).replays > 0


def test_load_runs_a_file_on_the_fast_kernels(tmp_path):
    vae = models.vae()
    polytrace.export(vae, tmp_path / "vae.pt", image, [(4, 4)])
    loaded, latent = polytrace.load(tmp_path / "vae.pt"), picture(3, 5)
    want = vae.decode(latent).sample
    with torch.profiler.profile() as profile:
        assert_matches([loaded.decode(latent), loaded.decode(z=latent)], [want, want])
    assert polytrace.stats(loaded).replays == 1 and "1 replay" in polytrace.explain(loaded)
    assert any(event.name == "polytrace::conv2d" for event in profile.events())
    moments = vae.encode(want).latent_dist
    assert_matches(loaded.encode(want)[0].contiguous(), moments.mean.contiguous())
    with pytest.raises(AttributeError, match="no method forward; it has decode, encode"):
        loaded(latent)
    with pytest.raises(TypeError, match="z must be a tensor, not int"):
        loaded.decode(3)
    with pytest.raises(RuntimeError, match="No such file"):
        polytrace.load(tmp_path / "absent.pt")


def test_a_trace_is_a_script_module_that_shares_the_weights(tmp_path):
    model = Net(flips_when_odd)
    traced = polytrace.trace(model, picture)
    assert isinstance(traced, torch.jit.ScriptModule) and "forward" not in vars(model)
    model.conv.bias.add_(1)
    traced.save(tmp_path / "traced.pt")
    outer = trace(torch.nn.Sequential(traced), picture())
    x = picture(9, 14, 3)
    for runner in (
        traced,
        outer,
        load(tmp_path / "traced.pt"),
        polytrace.load(tmp_path / "traced.pt"),
    ):
        assert_matches(runner(x), model(x))


def test_a_size_that_is_not_served_gets_one_short_error(tmp_path):
    model = Net(lambda self, x: x * (2 if x.size(2) % 2 else 3) * (5 if x.size(3) % 2 else 7))
    traced = polytrace.trace(model, image, [(8, 8), (9, 8)])
    traced.save(tmp_path / "model.pt")
    errors = []
    for runner in (traced, polytrace.load(tmp_path / "model.pt"), load(tmp_path / "model.pt")):
        with pytest.raises((RuntimeError, torch.jit.Error)) as raised:
            runner(image(9, 9))
        errors.append(str(raised.value))
    assert errors[0] == errors[1] and "\n" not in errors[0]
    assert "x=[1, 4, 9, 9]: the nearest one needs x.size(3) % 2 == 0  (test_sweep.py:" in errors[0]
    assert errors[2].count("x.size(3) % 2") == 1 and len(errors[2]) < 1500


def plane(height, width):
    return torch.randn(1, 2, height, width)


NARROW = {"height": (8, 48), "width": (8, 48)}


@pytest.mark.parametrize(
    ("model", "subject"),
    [
        (lambda x: (x * 2, x.size(2)), lambda x: (x * 2, 8)),
        (lambda x: x.sum().item(), lambda x: 0.0),
        (lambda x: x.numpy() * 2, lambda x: x.numpy()),
        (lambda x: {"a": x, "b": -x}, lambda x: {"b": x, "a": -x}),
        (lambda x: x.mul_(2) * 0, lambda x: x * 0),
        (
            lambda x: x * (3 if x.size(2) % 10 == 5 and x.size(2) > 20 else 2),
            lambda x: x * (3 if x.size(2) == 25 or x.size(2) == 35 else 2),
        ),
    ],
)
def test_every_effect_and_every_pair_of_branches_is_compared(model, subject):
    assert polytrace.sweep(model, plane, subject=subject, ranges=NARROW).wrong


def test_inputs_keep_their_layout():
    inputs = lambda height, width: plane(height, 1).expand(1, 2, height, width)  # noqa: E731
    assert polytrace.sweep(lambda x: x.reshape(-1), inputs, [(8, 9)], lambda x: x.view(-1)).crashes


def test_a_sweep_reaches_the_top_of_its_ranges_and_says_what_it_only_samples():
    double = lambda x: x * 2  # noqa: E731
    file = polytrace.trace(lambda x: x * 2 if x.size(2) < 30 else x + x, plane, [(8, 8)])
    assert polytrace.sweep(double, plane, subject=file, ranges=NARROW).crashes
    report = polytrace.sweep(double, plane, subject=lambda x: x.numpy() * 2, ranges=NARROW)
    assert len(report.sizes) > 30 and "the subject's branches are not known" in str(report)


def test_listed_sizes_are_a_height_and_a_width_by_position():
    seen = []

    def inputs(height, across=None, batch=2):
        seen.append((height, across, batch))
        return plane(height, across)

    polytrace.sweep(
        lambda x: -x, functools.wraps(inputs)(lambda *a: inputs(*a)), [(8, 9)]
    ).assert_ok()
    assert set(seen) == {(8, 9, 2)}


def test_a_flag_that_changes_only_at_the_far_corner_is_not_exported():
    inputs = lambda height, width: (plane(height, width), height * width > 250 * 250)  # noqa: E731
    with pytest.raises(RuntimeError, match="other than tensors differ"):
        polytrace.trace(lambda x, large: x * (2 if large else 3), inputs)


def test_a_table_that_grows_at_a_huge_size_gets_its_values():
    class Growing(torch.nn.Module):
        table = torch.full((20000, 4), 0.5)

        def forward(self, q):
            fresh = q.new_ones(q.size(2), 4) * 0.5
            if q.size(2) > self.table.size(0):
                self.table = fresh
            return torch.nn.functional.scaled_dot_product_attention(q, q, q) * fresh

    model = polytrace.wrap(Growing())
    polytrace.warm(
        model, lambda tokens=8: torch.randn(1, 1, tokens, 4), ranges={"tokens": {8, 20001}}
    )
    assert torch.equal(model.table, torch.full((20001, 4), 0.5))

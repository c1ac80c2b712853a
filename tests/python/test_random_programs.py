"""A fixed sample of the programs that `./run fuzz` draws, and proof that their check can fail."""

import pytest
import torch

import polytrace
import random_programs

SEEDS_IN_A_GROUP = 20


@pytest.fixture(autouse=True)
def one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.mark.parametrize("group", range(5))
def test_programs_give_eager_s_results(group):
    seeds = range(group * SEEDS_IN_A_GROUP, (group + 1) * SEEDS_IN_A_GROUP)
    replays = sum(random_programs.check(seed).replays for seed in seeds)
    assert replays >= 4 * len(seeds)


@pytest.mark.parametrize("side_exit", [False, True])
@pytest.mark.parametrize("group", range(3))
def test_followed_programs_give_eager_s_results(group, side_exit):
    seeds = range(group * SEEDS_IN_A_GROUP, (group + 1) * SEEDS_IN_A_GROUP)
    followed = sum(random_programs.check_following(seed, side_exit) for seed in seeds)
    assert followed >= len(seeds)


def test_a_seed_names_one_program():
    assert random_programs.generate(5) == random_programs.generate(5) != random_programs.generate(6)


def draw_once_more(x, results):
    torch.rand(1)
    return results


def write_to_an_argument(x, results):
    x[0, 0, 0, 0] += 1
    return results


def fail(x, results):
    raise RuntimeError("not eager's")


@pytest.mark.parametrize(
    ("spoil", "complaint"),
    [
        (lambda x, results: [results[0].mul_(1.001), *results[1:]], "where eager has"),
        (lambda x, results: [results[0].mT.contiguous().mT, *results[1:]], "are not eager's"),
        (lambda x, results: [x, *results[1:]], "are not eager's"),
        (write_to_an_argument, "the buffer has"),
        (draw_once_more, "another random state"),
        (fail, "the error is RuntimeError: not eager's"),
    ],
)
def test_a_fault_is_reported_with_its_program(spoil, complaint):
    def wrap_badly(model, **options):
        model.register_forward_hook(lambda _, arguments, results: spoil(arguments[0], results))
        return polytrace.wrap(model, **options)

    with pytest.raises(AssertionError, match=f"(?s)seed 0:.*def forward.*{complaint}"):
        random_programs.check(0, wrap=wrap_badly)


def test_a_model_that_is_never_replayed_fails():
    with pytest.raises(AssertionError, match="not wrapped"):
        random_programs.check(0, wrap=lambda model, **_: model)

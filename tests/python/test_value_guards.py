"""A model that reads small integer or boolean tensors has a graph for each answer."""

import diffusers
import pytest
import torch

import polytrace
from pairs import Net, Pair, assert_matches, picture

READS = {
    "item": lambda x, mask: x[..., : mask.sum().item()],
    "index": lambda x, mask: x[..., : mask.sum()],
    "tolist": lambda x, mask: x.split([n := mask.sum(1).tolist()[0], 8 - n], 3)[0],
    "nested list": lambda x, mask: x * sum(i for i, on in enumerate(mask.tolist()[0]) if on),
    "equal": lambda x, mask: x * 2 if torch.equal(mask, mask.flip(1)) else x,
    "mask": lambda x, mask: x[..., mask[0]].flatten(2),
    "nonzero": lambda x, mask: x.index_select(3, mask[0].nonzero().flatten()),
    "where": lambda x, mask: x[..., torch.where(mask[0])[0]],
    "masked_select": lambda x, mask: x.masked_select(mask).view(1, 4, 8, -1),
    "repeats": lambda x, mask: x.repeat_interleave(mask[0] + 1, 3),
}


def mask_of(length):
    return (torch.arange(8) < length)[None]


@pytest.mark.parametrize("confirm", [True, False])
@pytest.mark.parametrize("name", READS)
def test_each_answer_is_replayed(name, confirm):
    pair = Pair(Net(lambda self, x, mask: READS[name](x, mask).sin()), confirm=confirm)
    for length in (3, 8, 5):
        pair.replays(picture(), mask_of(length))
    for mask in (mask_of(3), mask_of(8), mask_of(5)):
        pair.replays(picture(), mask, settling=0)
    pair.replays(picture(), mask_of(3).flip(1))
    pair.replays(picture(batch=1), mask_of(2))


def test_a_wrong_answer_undoes_what_came_before():
    def rest(self, x, count):
        self.total.add_(torch.rand(1))
        return x.repeat(1, int(count), 1, 1) * self.total

    pair = Pair(Net(rest, total=torch.zeros(1)))
    for count in (1, 2, 1):
        pair.replays(picture(), torch.tensor(count))


def test_a_buffer_is_read_anew():
    pair = Pair(Net(lambda self, x: x * self.level.item(), level=torch.tensor(2)))
    pair.replays(picture())
    pair.edit(lambda model: model.level.add_(1))
    pair.replays(picture())


def test_answers_that_never_repeat_count_as_a_read_of_values():
    pair = Pair(Net(lambda self, x, step: x * step.item()))
    for step in range(40):
        pair.compare(lambda model, step=step: model(picture(), torch.tensor(step)))
    assert pair.stats.fallbacks >= 30 and "they are new in each call" in pair.explanation
    pair.replays(picture(), torch.tensor(7), settling=100)


@pytest.mark.parametrize(
    "read",
    [
        lambda x: (x > 0).sum().item(),
        lambda x: x.long().flatten().tolist()[0],
        lambda x: len(x[x > 0]),
        lambda x: torch.randint(9, ()).item(),
        lambda x: torch.arange(5000).tolist()[1],
    ],
)
def test_other_reads_fall_back(read):
    Pair(Net(lambda self, x: x * read(x))).falls_back(picture(), because="values")


@pytest.mark.parametrize("name", ["item", "tolist", "equal"])
def test_an_export_asks_again(name, tmp_path):
    pair, x = Pair(Net(lambda self, x, mask: READS[name](x, mask).sin())), picture()
    pair.replays(x, mask_of(8 if name == "equal" else 3))
    pair.replays(x, mask_of(8))
    polytrace.export(pair.wrapped, tmp_path / "net.pt")
    loaded = polytrace._C.Loaded(bytes(tmp_path / "net.pt"))
    assert_matches(loaded.run("forward", [x, mask_of(8)]), pair.plain(x, mask_of(8)))
    with pytest.raises(Exception, match="no specialization"):
        loaded.run("forward", [x, mask_of(5)])


def test_a_size_that_follows_values_is_not_exported(tmp_path):
    pair = Pair(Net(lambda self, x, mask: READS["mask"](x, mask)))
    pair.replays(picture(), mask_of(3))
    with pytest.raises(RuntimeError, match="depends on a tensor's values"):
        polytrace.export(pair.wrapped, tmp_path / "net.pt")


def test_lumina_is_replayed_whole_at_each_prompt_length():
    model = diffusers.Lumina2Transformer2DModel(
        sample_size=8, in_channels=4, hidden_size=24, num_layers=1, num_refiner_layers=1,
        num_attention_heads=3, num_kv_heads=1, multiple_of=2, axes_dim_rope=(4, 2, 2),
        axes_lens=(32, 32, 32), cap_feat_dim=8,
    )  # fmt: skip
    pair = Pair(model)
    for length in (3, 6, 3):
        inputs = picture(), torch.rand(1), torch.randn(1, 8, 8), mask_of(length)
        pair.replays_with(lambda model, inputs=inputs: model(*inputs).sample)
    assert pair.stats.recordings == 2

"""Tracing names the line that made a bad value. Each program marks that line with `# ORIGIN`."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader
from torchvision import tv_tensors

from tests.guard.cases import CASES, report_of
from tests.guard.tracing import text_at, traced_report

PADDING = 12

# The line that made each case's value, and the other lines that its report points to.
MAKERS = {
    "bad_bce_input_above_one.py": (18, [9]),
    "bad_bce_input_nan.py": (14, []),
    "bad_bernoulli_above_one.py": (15, [14]),
    "bad_ctc_label_past_alphabet.py": (12, []),
    "bad_gather_ignore_label.py": (19, []),
    "bad_index_add_edge_id.py": (23, [8]),
    "bad_index_buffer_reused_before_backward.py": (17, []),
    "bad_index_put_grid_edge.py": (13, [9]),
    "bad_index_select_lookup_miss.py": (11, []),
    "bad_int32_key_overflow.py": (13, [16]),
    "bad_label_equals_num_classes.py": (16, []),
    "bad_masked_scatter_short_source.py": (17, []),
    "bad_multinomial_all_masked.py": (15, []),
    "bad_one_hot_void_label.py": (24, []),
    "bad_segment_type_id.py": (23, [11]),
    "bad_token_past_vocab.py": (28, [10, 16]),
}


@pytest.mark.parametrize("name", CASES)
def test_the_maker_of_each_cases_value_is_named(name, device):
    origin = report_of(name, device, {"trace": True})[0]["origin"]
    others = [origin[key]["line"] for key in ("constant", "table") if origin[key]]
    assert (origin["line"], others) == MAKERS[name]


def lose(labels):
    F.cross_entropy(torch.zeros(labels.numel(), 10, device=labels.device), labels.flatten(), ignore_index=255)


def through_views_copies_and_casts(device):
    labels = torch.arange(12, dtype=torch.int16).view(3, 4)  # ORIGIN
    lose(labels.T.contiguous().to(device).float()[1:].flip(0).long())


def through_a_write_to_a_slice(device):
    labels = torch.randint(0, 10, (4, 4), device=device)
    labels[0] = 255
    labels[2, 1:3] = 10  # ORIGIN
    labels[3] = 4
    lose(labels)


def through_a_masked_write(device):
    labels = torch.tensor([1, 2, 255], device=device)
    labels[labels == 2] = 11  # ORIGIN
    lose(labels)


def through_padding_beside_an_ignored_label(device):
    labels = torch.tensor([1, 2, 255], device=device)
    lose(F.pad(labels, (0, 2), value=10))  # ORIGIN


def through_a_large_batch(device):
    samples = [torch.randint(0, 10, (3,)) for _ in range(50)]
    samples[7] = torch.full((3,), 10)  # ORIGIN
    lose(torch.cat([torch.stack(samples), torch.zeros(1, 3, dtype=torch.long)]).to(device))


def through_a_long_lived_buffer(device):
    buffer = torch.zeros(100, dtype=torch.long, device=device)
    buffer[0] = -1  # ORIGIN
    for slot in range(1, 100):
        buffer[slot] = slot % 10
    lose(buffer)


def through_indexing_sorting_and_out(device):
    table = torch.tensor([3, 4, 17], device=device)  # ORIGIN
    out = torch.empty(2, dtype=torch.long, device=device)
    torch.index_select(
        table[torch.tensor([2, 0, 1])].sort().values, 0, torch.tensor([0, 2]).to(device), out=out
    )
    lose(out)


def by_arithmetic_in_place(device):
    labels = torch.arange(5, device=device)
    labels -= 1  # ORIGIN
    lose(labels.clone())


def by_a_cast_that_wraps(device):
    labels = torch.tensor([1, 200], device=device)
    narrow = labels.to(torch.int8)  # ORIGIN
    lose(narrow.long())


def after_a_buffer_is_overwritten(device):
    buffer = torch.full((3,), 10, device=device)
    fresh = torch.tensor([1, 10, 20])  # ORIGIN
    lose(buffer.copy_(fresh))


def from_numpy(device):
    mask = torch.from_numpy(np.array([[1, 30]], dtype=np.uint8))  # ORIGIN
    lose(tv_tensors.Mask(mask).to(device).long())


def in_inference_mode(device):
    with torch.inference_mode():
        labels = torch.arange(12.0).view(3, 4)  # ORIGIN
        lose(labels.T.reshape(-1).to(device, torch.long).contiguous())


def nan_through_a_network(device):
    scaled = torch.zeros(2, 3, device=device) / 0  # ORIGIN
    net = nn.Sequential(nn.Linear(3, 3), nn.ReLU(inplace=True), nn.Linear(3, 3), nn.Sigmoid()).to(device)
    torch.bernoulli(net(scaled))


def nan_in_the_half_that_is_used(device):
    both = torch.ones(2, 3, device=device)
    both[0] = (-both[0]).sqrt()
    clean = both[1] * 2
    torch.bernoulli((-clean).log())  # ORIGIN


def nan_kept_by_batch_norm(device):
    norm = nn.BatchNorm1d(3).to(device)
    norm(torch.full((2, 3), -1.0, device=device).log())  # ORIGIN
    torch.bernoulli(norm.eval()(torch.ones(2, 3, device=device)).sigmoid())


def nan_from_backward_through_an_optimizer(device):
    weights = [nn.Parameter(torch.zeros(2, device=device)) for _ in range(12)]
    optimizer = torch.optim.Adam(weights, foreach=True)
    loss = torch.stack(weights).square().sum().sqrt()
    loss.backward()  # ORIGIN
    optimizer.step()
    torch.bernoulli(weights[3].sigmoid())


def nan_from_an_optimizer(device):
    weights = [nn.Parameter(torch.zeros(2, device=device)) for _ in range(12)]
    optimizer = torch.optim.Adam(weights, eps=0, foreach=True)
    torch.stack(weights).square().sum().backward()
    optimizer.step()  # ORIGIN
    torch.bernoulli(weights[3].sigmoid())


def infinity_through_arithmetic(device):
    huge = torch.full((2,), 300.0, dtype=torch.half, device=device).square()  # ORIGIN
    torch.bernoulli((huge + 1).float())


def through_rounding_to_bfloat16_and_back(device):
    chances = torch.linspace(0, 1, 4, device=device)
    chances[2] = 1.3  # ORIGIN
    torch.bernoulli(chances.bfloat16().float())


def by_overflow_to_bfloat16(device):
    huge = torch.full((2,), torch.finfo(torch.float32).max, device=device)
    narrow = huge.bfloat16()  # ORIGIN
    torch.bernoulli(narrow + 1)


def nan_from_an_optimizer_through_a_cast(device):
    weights = [nn.Parameter(torch.zeros(2, device=device)) for _ in range(12)]
    optimizer = torch.optim.Adam(weights, eps=0, foreach=True)
    torch.stack(weights).square().sum().backward()
    optimizer.step()  # ORIGIN
    torch.bernoulli(weights[3].bfloat16().sigmoid())


@pytest.mark.parametrize(
    "program",
    [
        through_views_copies_and_casts,
        through_a_write_to_a_slice,
        through_a_masked_write,
        through_padding_beside_an_ignored_label,
        through_a_large_batch,
        through_a_long_lived_buffer,
        through_indexing_sorting_and_out,
        by_arithmetic_in_place,
        by_a_cast_that_wraps,
        after_a_buffer_is_overwritten,
        from_numpy,
        in_inference_mode,
        nan_through_a_network,
        nan_in_the_half_that_is_used,
        nan_kept_by_batch_norm,
        nan_from_backward_through_an_optimizer,
        nan_from_an_optimizer,
        infinity_through_arithmetic,
        through_rounding_to_bfloat16_and_back,
        by_overflow_to_bfloat16,
        nan_from_an_optimizer_through_a_cast,
    ],
)
def test_a_value_is_followed(program, device):
    report = traced_report(lambda: program(device))
    assert text_at(report["origin"]).endswith("# ORIGIN"), report["message"]
    assert f":{report['origin']['line']} in {program.__name__}" in report["message"]


class Masks:
    def __len__(self):
        return 4

    def __getitem__(self, index):
        mask = torch.zeros(2, 2, dtype=torch.long)
        if index == 3:
            mask[0, 1] = 10  # ORIGIN
        return {"mask": mask}


@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_a_value_is_followed_out_of_a_loaders_worker(device):
    def train():
        pin = device.type == "cuda"
        for batch in DataLoader(Masks(), 2, num_workers=1, pin_memory=pin, multiprocessing_context="fork"):
            lose(batch["mask"].to(device))

    assert text_at(traced_report(train)["origin"]).endswith("# ORIGIN")


def test_a_value_that_is_older_than_the_tracer_is_not_blamed_on_an_operator():
    labels = torch.tensor([1, 10])
    report = traced_report(lambda: lose(labels.clone()))
    assert (report["origin"]["how"], report["origin"]["op"]) == ("found", "clone")
    assert "came from outside the traced operators" in report["message"]


def test_a_write_through_numpy_is_not_blamed_on_an_operator():
    def program():
        labels = torch.zeros(3, dtype=torch.long)
        labels.numpy()[1] = 10
        lose(labels)

    assert "written by code that tracing cannot see" in traced_report(program)["message"]


def test_lines_that_could_both_have_made_it_are_both_named():
    def program():
        wide = torch.tensor([-5, 10, 300])
        narrow = torch.tensor([0, 255])
        lose(torch.cat([wide[1:2], narrow]))

    origin = traced_report(program)["origin"]
    assert {text_at(place).split()[0] for place in (origin, *origin["rivals"])} == {"wide", "narrow"}


def test_the_operands_of_a_nan_are_named():
    def program():
        scores = torch.zeros(1, 3).masked_fill(torch.ones(1, 3, dtype=torch.bool), -torch.inf)
        torch.multinomial((scores / 2).softmax(-1), 1)

    report = traced_report(program)
    assert report["origin"]["op"] == "softmax"
    assert "from the -inf of masked_fill at" in report["message"]


def test_the_write_that_brought_the_value_is_named_too():
    origin = report_of("bad_index_buffer_reused_before_backward.py", "cpu", {"trace": True})[0]["origin"]
    assert text_at(origin["latest"]) == "actions.data.copy_(batch)"


def test_the_variable_behind_a_number_and_the_table_are_named():
    def program():
        words = nn.Embedding(PADDING, 4)
        words(torch.full((2,), PADDING))

    origin = traced_report(program)["origin"]
    assert text_at(origin["constant"]) == "PADDING = 12"
    assert text_at(origin["table"]).startswith("words = nn.Embedding")

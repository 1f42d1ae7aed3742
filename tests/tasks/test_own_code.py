"""Users' own modules, datasets, transforms and losses in `surefoot.train`, and their mistakes."""

import random
import shutil
from collections import OrderedDict
from typing import Literal

import albumentations as A
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchvision.transforms import v2

import surefoot
from surefoot import InputError
from surefoot.data import Sample, open_dataset, transforms
from surefoot.models import Segmenter, SegmenterOutput, add_segmenter, register_model
from surefoot.structures import Detections
from tests.cli import program
from tests.cli.program import assert_same_weights, history, read_json, weights
from tests.tasks import lidar, points, rotated

pytestmark = pytest.mark.usefixtures("no_report", "forgets_added_models")
PLAN = {"steps": 4, "batch_size": 2, "checkpoint_every": 2, "log_every": 1, "device": "cpu"}


def pair(seed, size=(40, 48)):
    image = np.random.default_rng(seed).integers(0, 256, (*size, 3), np.uint8)
    return image, (image[..., 0] > 127).astype(np.uint8)


PAIRS = [pair(seed) for seed in range(5)]


class Net(nn.Module):
    def __init__(self, classes=2, wrap=lambda logits: logits):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4), nn.Dropout(0.1))
        self.head, self.wrap = nn.Conv2d(4, classes, 1), wrap

    def forward(self, images):
        return self.wrap(self.head(self.body(images)))


def train(run, model=None, samples=PAIRS, transform=None, **settings):
    data = {"train": samples, "val": PAIRS[:2]}
    plan = {"classes": ["dark", "bright"], **PLAN, **settings}
    return surefoot.train(model or Net(), data, run, transform, **plan)


def rewound(run):
    ignored = shutil.ignore_patterns("model.*", "best.*", "checkpoint-*4.*")
    return shutil.copytree(run, run.with_name("resumed"), ignore=ignored)


def test_a_module_learns_in_place_and_its_run_needs_it_again(tmp_path):
    net = Net()
    assert train(tmp_path, net, steps=40, lr=0.1, scale=1, colour_jitter=0, size_multiple=1)["miou"] > 90
    trained = surefoot.load(tmp_path, model=(again := Net()), device="cpu")
    assert trained.module is again and not again.training
    torch.testing.assert_close(again.state_dict(), net.state_dict())
    assert [
        (mask == truth).mean() > 0.9
        for mask, (_, truth) in zip(trained.predict([PAIRS[3][0]]), PAIRS[3:4], strict=True)
    ] == [True]
    with pytest.raises(InputError, match=r"(?s)trained from an nn.Module.*model=Net\(...\)"):
        surefoot.load(tmp_path)
    with pytest.raises(InputError, match="does not fit Net: head"):
        surefoot.load(tmp_path, model=Net(3))
    program.surefoot("predict", tmp_path, "a.png", "--out", tmp_path / "out").failed("holds no code")


@pytest.mark.parametrize(
    "wrap", [lambda x: {"out": x}, lambda x: OrderedDict(logits=x), lambda x: SegmenterOutput(x, ())]
)
def test_the_usual_forms_of_output_train_alike(wrap, tmp_path):
    train(tmp_path / "plain"), train(tmp_path / "wrapped", Net(wrap=wrap))
    assert_same_weights(tmp_path / "wrapped", tmp_path / "plain")


def test_torchvisions_auxiliary_logits_add_to_the_loss(tmp_path):
    train(tmp_path / "plain"), train(tmp_path / "both", Net(wrap=lambda x: {"out": x, "aux": x}))
    assert history(tmp_path / "both")[0]["train/loss"] == pytest.approx(
        1.4 * history(tmp_path / "plain")[0]["train/loss"]
    )


def test_frozen_norms_and_infinite_buffers_stay_as_they_are(tmp_path):
    net = Net()
    net.body[1].eval().requires_grad_(False)
    net.register_buffer("mask", torch.tensor([0, -torch.inf]))
    train(tmp_path, net, ema=0.9, eval_every=1)
    assert not weights(tmp_path)["body.1.running_mean"].any()
    assert weights(tmp_path)["mask"].tolist() == [0, -torch.inf]


def test_layers_may_be_frozen_on_resuming_but_not_unfrozen_on_the_way(tmp_path):
    train(tmp_path)
    before, net = weights(tmp_path), Net()
    net.head.requires_grad_(False)
    train(tmp_path, net, resume=True, steps=5)
    assert torch.equal(weights(tmp_path)["head.weight"], before["head.weight"])
    with pytest.raises(InputError, match=r"a callback unfroze head\.weight"):
        train(tmp_path, net, overwrite=True, callbacks=[lambda state: state.module.requires_grad_(True)])


def test_a_network_that_exports_wrongly_is_refused(tmp_path):
    def net():
        return Net(wrap=lambda logits: -logits if logits.shape[2] > 512 else logits)

    train(tmp_path, net())
    with pytest.raises(InputError, match="of a 601 x 777 image differently"):
        surefoot.load(tmp_path, model=net()).export(tmp_path / "model.onnx")
    assert not (tmp_path / "model.onnx").exists()


def test_tied_weights_are_saved_and_averaged(tmp_path):
    net = nn.Sequential(nn.Conv2d(3, 3, 1), nn.Conv2d(3, 3, 1), nn.Conv2d(3, 2, 1))
    net[1].weight = net[0].weight
    train(tmp_path, net, ema=0.9)
    assert torch.equal(weights(tmp_path)["0.weight"], weights(tmp_path)["1.weight"])


def test_a_module_is_fine_tuned_to_other_classes(tmp_path):
    train(tmp_path / "run")
    train(tmp_path / "tuned", Net(3), classes=["a", "b", "c"], pretrained=tmp_path / "run", lr=1e-12)
    torch.testing.assert_close(*(weights(tmp_path / name)["body.0.weight"] for name in ("tuned", "run")))


class Noisy(torch.utils.data.Dataset):
    """It augments for itself, from every generator there is."""

    def __init__(self):
        self.transform = A.Compose([A.RandomCrop(32, 32)])

    def __len__(self):
        return len(PAIRS)

    def __getitem__(self, index):
        image, mask = self.transform(image=PAIRS[index][0], mask=PAIRS[index][1]).values()
        noise = random.randrange(9) + np.random.randint(9) + torch.randint(9, ()).item()
        return torch.from_numpy(image // 2 + noise).permute(2, 0, 1), torch.from_numpy(mask).long()


def in_place(sample):
    sample.image[:] //= 2
    return sample


PIPELINE = None  # Made in the test: what exists at import is frozen, and the collector does not list it.
TRANSFORMS = {
    "a global pipeline": lambda: lambda image, mask: PIPELINE(image=image, mask=mask),
    "nn.Sequential": lambda: nn.Sequential(v2.RandomCrop((24, 40)), v2.RandomInvert()),
    "albumentations": lambda: A.Compose(
        [A.RandomCrop(24, 40), A.OneOf([A.GaussNoise(), A.HorizontalFlip()])]
    ),
    "torchvision": lambda: v2.Compose([v2.RandomCrop((24, 40)), v2.RandomVerticalFlip()]),
    "ours": lambda: transforms.Compose([transforms.RandomScaledCrop((24, 40)), transforms.ColorJitter(0.3)]),
    "keywords": lambda: (
        lambda image, mask: (image[(top := random.randrange(9)) :][:24, :40], mask[top:][:24, :40])
    ),
}


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("kind", [*TRANSFORMS, "inside the dataset", "in place"])
def test_random_augmentation_resumes_exactly_whatever_the_workers(kind, tmp_path, monkeypatch):
    monkeypatch.setitem(globals(), "PIPELINE", A.Compose([A.RandomCrop(24, 40), A.HorizontalFlip()]))

    def given():
        if kind == "inside the dataset":
            return {"samples": torch.utils.data.Subset(Noisy(), range(5))}
        return {"transform": TRANSFORMS[kind]() if kind in TRANSFORMS else in_place}

    train(run := tmp_path / "run", **given())
    train(resumed := rewound(run), **given(), resume=True, workers=1)
    assert_same_weights(resumed, run)
    if kind in TRANSFORMS:
        assert read_json(run / "run.json")["settings"]["crop"] == [24, 40]


def test_a_seed_decides_a_run_on_a_dataset_that_augments_for_itself(tmp_path):
    train(tmp_path / "one", samples=Noisy()), train(tmp_path / "other", samples=Noisy())
    assert_same_weights(tmp_path / "one", tmp_path / "other")


@pytest.mark.parametrize(
    ("transform", "short_side", "warns"),
    [(A.Resize(20, 24), None, True), (A.Resize(20, 24), 20, False), (A.RandomCrop(20, 24), None, False)],
)
def test_a_transform_that_trains_at_another_scale_is_warned_of(
    transform, short_side, warns, tmp_path, capsys
):
    train(tmp_path, transform=transform, short_side=short_side)
    assert ("Set short_side=20" in capsys.readouterr().err) == warns


def test_a_batch_with_no_label_does_not_stop_a_mean_loss(tmp_path):
    samples = [PAIRS[0], (PAIRS[1][0], np.full_like(PAIRS[1][1], 255))]
    train(tmp_path, samples=samples, batch_size=1, loss=nn.CrossEntropyLoss())
    assert [row["train/loss"] for row in history(tmp_path)].count(0) == 2


def test_albumentations_steps_draw_independently(tmp_path):
    seen, corner = set(), np.zeros((32, 32), np.uint8)
    corner[0, 0] = 1

    def note(mask, **_):
        seen.add(int(mask.argmax()))
        return mask

    flips = A.Compose([A.HorizontalFlip(), A.VerticalFlip(), A.Lambda(mask=note)])
    train(tmp_path, samples=[(pair(0, (32, 32))[0], corner)], transform=flips, batch_size=8)
    assert len(seen) == 4


def test_a_transform_replaces_the_built_in_augmentation_unless_that_is_asked_for(tmp_path, capsys):
    seen, net = [], Net()
    net.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].clone()) if net.training else None)
    samples, plain = [pair(0, (32, 32))], {"mean": (0, 0, 0), "std": (1, 1, 1)}
    train(
        tmp_path / "run", net, samples, lambda sample, rng: sample.replace(image=255 - sample.image), **plain
    )
    assert all(np.array_equal(image.permute(1, 2, 0), 255 - samples[0][0]) for image in torch.cat(seen))
    train(tmp_path / "flipped", transform=in_place, flip=True)
    assert read_json(tmp_path / "flipped/run.json")["settings"]["flip"]
    train(tmp_path / "flipped", resume=True, steps=5)
    assert "the transform from in_place to None" in capsys.readouterr().err


@pytest.mark.parametrize(
    "loss", [nn.CrossEntropyLoss(), lambda logits, labels: F.cross_entropy(logits, labels, ignore_index=255)]
)
def test_a_loss_gets_full_size_logits_and_its_own_ignore_index(loss, tmp_path, device):
    plan = {
        "scale": (0.5, 0.6),
        "class_weights": None,
        "ohem_threshold": None,
        "device": device,
        "optimizer": "sgd",
        "lr": 0.1,
    }
    for name, own in {"built in": "ce", "own": loss}.items():
        train(tmp_path / name, Net(wrap=nn.AvgPool2d(2)), loss=own, precision="float32", workers=0, **plan)
    torch.testing.assert_close(
        weights(tmp_path / "own"), weights(tmp_path / "built in"), rtol=1e-3, atol=1e-5
    )


def test_a_loss_that_knows_no_ignore_index_trains_until_it_would_meet_one(tmp_path, device):
    plan = {"loss": lambda logits, labels: F.cross_entropy(logits, labels), "device": device, "workers": 0}
    train(tmp_path / "whole", scale=1, **plan)
    with pytest.raises(InputError, match=r"(?s)fails on the label 255.*ignore_index=255"):
        train(tmp_path / "padded", scale=0.5, **plan)
    assert torch.ones(1, device=device).item()


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"model": Net(5)}, r"Net: returned float32 of shape \(2, 5, 32, 32\).*with 2 classes"),
        ({"model": Net(wrap=lambda x: (x, x))}, r"returned tuple.*logits \(N, classes, h, w\)"),
        ({"model": Net(wrap=lambda x: x.mean((2, 3)))}, r"of shape \(2, 2\).*logits \(N, classes, h, w\)"),
        ({"model": Net(wrap=torch.Tensor.detach)}, "no gradient"),
        ({"model": nn.Conv2d(1, 2, 1)}, r"Conv2d: raised RuntimeError.*images \(N, 3, H, W\)"),
        ({"model": nn.LazyConv2d(2, 1)}, "Run one batch through"),
        ({"model": nn.DataParallel(Net())}, r"Give its \.module"),
        ({"model": nn.ReLU()}, "no parameters to train"),
        ({"model": Net(), "width": 8}, "unknown setting 'width'"),
        ({"samples": [(PAIRS[0][0] / 255, PAIRS[0][1])]}, r"train\[0\].*must be uint8"),
        ({"samples": [PAIRS[0], PAIRS[1][0]]}, r"train\[1\].*an \(image, mask\) pair"),
        ({"samples": [(PAIRS[0][0], PAIRS[0][1] * 7)]}, r"train\[0\].*7"),
        ({"samples": iter(PAIRS)}, "not a sequence of samples"),
        ({"classes": None}, "need the names of their classes"),
        ({"transform": "flip"}, "the transform: is str"),
        ({"transform": A.HorizontalFlip}, "is the class HorizontalFlip"),
        ({"transform": lambda sample: None}, r"the transform, on train\[0\].*Sample"),
        ({"transform": lambda sample: 1 / 0}, r"raised ZeroDivisionError.*test_own_code.py:\d+.*takes a"),
        ({"transform": A.Normalize()}, "the transform.*without ToTensor or Normalize"),
        ({"transform": lambda sample: sample.replace(image=sample.image[1:])}, "the transform.*mask's size"),
        ({"loss": "focal_tversky"}, "unknown loss 'focal_tversky'"),
        ({"loss": nn.CrossEntropyLoss}, r"Give CrossEntropyLoss\(\)"),
        ({"loss": nn.CrossEntropyLoss(reduction="none")}, r"the loss: returned float32 of shape.*one number"),
        ({"loss": nn.BCEWithLogitsLoss()}, r"the loss: raised ValueError.*logits \(N, C, H, W\)"),
        ({"loss": lambda logits, labels: logits.sum().item()}, "the loss: returned float"),
        ({"loss": lambda logits, labels: logits.detach().sum()}, "no gradient"),
        ({"loss": nn.Bilinear(1, 1, 1)}, "would not be trained"),
    ],
)
def test_a_mistake_says_what_was_expected_and_leaves_no_run(given, message, tmp_path):
    with pytest.raises(InputError, match=f"(?s){message}"):
        train(tmp_path, **given)
    assert [path.name for path in tmp_path.iterdir()] in ([], [".lock"])


def test_a_registered_model_takes_typed_options_from_every_source(streets, tmp_path):
    def build(classes, widths: tuple[int, ...] = (4,), act: Literal["relu", "gelu"] = "relu", momentum=0.5):
        return nn.Sequential(nn.Conv2d(3, sum(widths), 1), nn.Conv2d(sum(widths), classes, 1))

    register_model(
        "mine", build, task="segmentation", recipe={"lr": 0.25, "model.act": "gelu", "model.widths": 1}
    )
    (config := tmp_path / "settings.yaml").write_text("model:\n  widths: [1, 1]\n  momentum: 0.25\n")
    program.train(
        streets, run := tmp_path / "run", "--config", config, model="mine", widths="2x3"
    ).succeeded()
    record = read_json(run / "run.json")
    assert record["options"] == {"widths": [2, 3], "act": "gelu", "momentum": 0.25}
    assert (record["settings"]["lr"], record["settings"]["momentum"]) == (0.25, 0.9)
    assert surefoot.load(run).module[0].out_channels == 5
    program.train(streets, tmp_path / "tuned", model="mine", pretrained=run).succeeded()
    program.train(streets, tmp_path / "no", "model.act=tanh", model="mine").failed("'relu' or 'gelu'")
    program.train(streets, tmp_path / "no", "model.width=2", model="mine").failed("Did you mean 'widths'?")
    program.train(streets, tmp_path / "no", "model.widths=2", model="mine", widths=3).failed("given twice")
    program.surefoot("eval", run, "--data", streets, "model.widths=2").failed("can be set only in training")


def test_options_come_back_from_a_run_as_they_were_given(tmp_path):
    calls = []

    def build(classes, sizes=(4, 4), rates: dict[int, float] | None = None, norm: str | None = "bn", tag="a"):
        calls.append((sizes, rates, norm, tag))
        return surefoot.create_model("fast_scnn", classes, auxiliary=False)

    register_model("wrapper", build, task="segmentation")
    train(tmp_path, "wrapper", rates={1: 2.0}, norm=None, tag="10", steps=1)
    train(tmp_path, "wrapper", resume=True, steps=2)
    surefoot.load(tmp_path)
    assert calls == [((4, 4), {1: 2.0}, None, "10")] * 3
    register_model("wrapper", build, task="segmentation", fit=lambda options, statistics: None)
    with pytest.raises(InputError, match="returns a dict of options"):
        train(tmp_path, "wrapper", overwrite=True)


def test_an_added_segmenter_trains_and_a_built_in_one_cannot_be_replaced(streets, tmp_path):
    class Added(Segmenter):
        def __init__(self, num_classes, *, width=4):
            super().__init__(num_classes, width=width)
            self.layers = nn.Sequential(nn.Conv2d(3, width, 1), nn.Conv2d(width, num_classes, 1))

        def forward(self, images):
            return SegmenterOutput(self.layers(images), ())

    add_segmenter("added", Added)
    scores = surefoot.train("added", streets, tmp_path, **PLAN, auxiliary=True, backbone=None)
    assert surefoot.load(tmp_path, device="cpu").evaluate(streets) == scores
    with pytest.raises(InputError, match="one of Surefoot's models"):
        add_segmenter("icnet", Added)


OTHER_TASKS = {
    "oriented_rcnn": ("harbours", rotated.SMALL),
    "pointpillars": ("scans", lidar.SMALL),
    "sparse_unet": ("yards", points.SMALL),
}


def mirrored(sample, rng):
    if rng.random() < 0.5:
        return sample
    if sample.points is None:
        boxes = sample.boxes * [-1, 1, 1, 1, -1] + [sample.image.shape[1], 0, 0, 0, 0]
        return sample.replace(image=sample.image[:, ::-1], boxes=boxes)
    points = sample.points * [1, -1, 1, 1][: sample.points.shape[1]]
    return sample.replace(
        points=points, boxes=None if sample.boxes is None else sample.boxes * [1, -1, 1, 1, 1, 1, -1]
    )


@pytest.mark.parametrize("model", OTHER_TASKS)
def test_every_task_takes_samples_in_memory_a_transform_and_a_loss(model, request, tmp_path):
    fixture, small = OTHER_TASKS[model]
    dataset, calls = open_dataset(request.getfixturevalue(fixture)), []
    data = {split: [one.replace(views=()) for one in dataset.split(split)] for split in ("train", "val")}

    def loss(first, labels=None):
        calls.append(None)
        return 2 * first["loss"] if labels is None else F.cross_entropy(first, labels, ignore_index=-1)

    plan = {**PLAN, **small, "classes": dataset.classes, "loss": loss, "train_split": "trainval"}
    scores = surefoot.train(model, data, run := tmp_path / "run", mirrored, **plan)
    assert len(calls) >= 4
    surefoot.train(model, data, resumed := rewound(run), mirrored, **plan, resume=True)
    assert_same_weights(resumed, run)
    surefoot.train(model, data, tmp_path / "same", lambda sample: sample, **plan)
    assert history(tmp_path / "same")[3]["train/loss"] != history(run)[3]["train/loss"]
    assert surefoot.load(run, device="cpu").evaluate(data) == scores


def test_albumentations_may_not_move_pixels_from_under_rotated_boxes(harbours, tmp_path):
    plan = {**PLAN, **rotated.SMALL, "steps": 1}
    surefoot.train(
        "oriented_rcnn", harbours, tmp_path / "run", A.Compose([A.Blur(), A.ColorJitter(), A.NoOp()]), **plan
    )
    with pytest.raises(InputError, match="HorizontalFlip, which would move the pixels but not"):
        surefoot.train(
            "oriented_rcnn", harbours, tmp_path / "no", A.Compose([A.OneOf([A.HorizontalFlip()])]), **plan
        )


class Guesser(nn.Module):
    """A detector of one box, which it returns in the way that it is told to."""

    def __init__(self, give=lambda found: [found]):
        super().__init__()
        self.box, self.give = nn.Parameter(torch.tensor([[9.0, 0, -1, 4, 2, 1.5, 0]])), give

    def forward(self, points, boxes=None, labels=None, score_threshold=0, nms_threshold=0):
        if boxes is not None:
            return {"box": (boxes[labels >= 0] - self.box).abs().mean()}
        return self.give(Detections(self.box, torch.ones(1), torch.zeros(1, dtype=torch.int64)))


def test_a_module_of_another_task_is_held_to_its_contract(tmp_path):
    box = np.array([[10, 0, -1, 4, 2, 1.5, 0]])
    scan = Sample(
        points=box[:, :3] + np.random.default_rng(0).uniform(-0.5, 0.5, (50, 3)), boxes=box, labels=[0]
    )
    plan = {**PLAN, "classes": ["car"], "task": "lidar", "transform": lambda sample: sample}
    assert surefoot.train(Guesser(), {"train": [scan], "val": [scan]}, tmp_path / "run", **plan)["map"] == 100
    for give, message in {
        (lambda found: tuple(found)): "returned tuple.*returns Detections",
        (lambda found: [found._replace(boxes=found.boxes[:, :5])]): r"must be \(K, 7\)",
        (lambda found: [found._replace(labels=found.labels + 1)]): r"not all in 0\.\.0",
    }.items():
        with pytest.raises(InputError, match=f"(?s){message}"):
            surefoot.train(Guesser(give), [scan], tmp_path / "no", **plan)

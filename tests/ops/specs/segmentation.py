import torch

from surefoot import ops
from surefoot.ops._segmentation import reference
from tests.ops.specs.resize import maps
from tests.ops.tester.spec import Call, OpSpec


def scored(shape, size, *, channels_last=False, label_dtype=torch.uint8, spread=2.0, ignored=0.2, **options):
    logits = (maps(*shape, channels_last=channels_last).detach() * spread).requires_grad_()
    target = torch.randint(shape[1], (shape[0], *size))
    target[torch.rand(target.shape) < ignored] = options.get("ignore_index", 255)
    return Call(logits, target.to(label_dtype), **options)


def with_label(value, dtype=torch.int64, **options):
    call = scored((2, 150, 2, 3), (6, 9), label_dtype=dtype, **options)
    call.args[1][1, 4, 7] = call.args[1][1, 5, 0] = value
    return call


def unlabelled(make):
    def made():
        call = make()
        options = {key: value for key, value in call.kwargs.items() if key == "align_corners"}
        return Call(call.args[0], call.args[1].shape[1:], **options)

    return made


SHAPES = {
    "typical": lambda: scored((2, 3, 3, 2), (12, 8)),
    "150 classes": lambda: scored((1, 150, 2, 3), (16, 24), channels_last=True),
    "19 classes aligned": lambda: scored((2, 19, 3, 4), (19, 25), channels_last=True, align_corners=True),
    "uneven scale": lambda: scored((1, 2, 11, 5), (27, 141), label_dtype=torch.int64),
    "wide": lambda: scored((3, 5, 1, 50), (2, 75), label_dtype=torch.int32),
    "same size": lambda: scored((1, 4, 5, 6), (5, 6), label_dtype=torch.int16),
    "shrink": lambda: scored((1, 4, 13, 17), (4, 3)),
    "from one pixel": lambda: scored((2, 4, 1, 1), (21, 6), align_corners=True),
    "to one pixel": lambda: scored((2, 4, 3, 3), (1, 1), align_corners=True, ignored=0),
    "1030 classes": lambda: scored(
        (1, 1030, 1, 2), (2, 3), channels_last=True, label_dtype=torch.int64, ignore_index=-100
    ),
    "a class is ignored": lambda: scored((1, 4, 2, 2), (8, 8), ignore_index=0),
    "equal logits": lambda: scored((1, 40, 2, 2), (5, 5), spread=0, channels_last=True),
    "all ignored": lambda: scored((2, 3, 2, 2), (8, 8), ignored=1),
    "no images": lambda: scored((0, 3, 2, 2), (8, 8)),
    "no pixels": lambda: scored((1, 3, 2, 2), (0, 8)),
}

LOSSES = {
    "weights": lambda: scored((2, 5, 3, 3), (12, 10), weight=torch.tensor([0.5, 0, 2, 1, 7])),
    "zero weights": lambda: scored((1, 2, 3, 3), (6, 6), weight=torch.zeros(2)),
    "large logits": lambda: scored((1, 6, 3, 3), (12, 12), spread=40),
    "ohem threshold": lambda: scored((2, 3, 3, 3), (12, 12), ohem_threshold=0.3, ohem_min_kept=5),
    "ohem least kept": lambda: scored(
        (2, 3, 3, 3), (12, 12), ohem_threshold=0.01, ohem_min_kept=50, weight=torch.rand(3)
    ),
    "ohem threshold alone": lambda: scored((2, 3, 3, 3), (12, 12), ohem_threshold=0.4, weight=torch.rand(3)),
    "ohem keeps none": lambda: scored((1, 3, 3, 3), (6, 6), ohem_threshold=1e-9),
    "ohem count alone": lambda: scored((2, 3, 3, 3), (12, 12), ohem_min_kept=20),
    "ohem keeps all": lambda: scored((1, 3, 3, 3), (6, 6), ohem_min_kept=10**6),
    "ohem all ignored": lambda: scored((1, 3, 3, 3), (6, 6), ohem_threshold=0.7, ohem_min_kept=9, ignored=1),
}

FUSED = "ce+0.5*focal+3*dice+tversky"
EVERY_TERM = f"{FUSED}+2*lovasz"


def with_loss(make, loss=FUSED, **options):
    def made():
        call = make()
        return Call(*call.args, loss, **call.kwargs, **options)

    return made


def points(count, classes):
    target = torch.randint(classes, (count,))
    return Call(torch.randn(count, classes, requires_grad=True), target.masked_fill(target == 1, 255))


SUMS = {
    "typical": with_loss(SHAPES["typical"], EVERY_TERM, label_smoothing=0.1),
    "65 classes": with_loss(lambda: scored((1, 65, 2, 2), (3, 4), channels_last=True), label_smoothing=0.1),
    "two bands": with_loss(lambda: scored((1, 2, 1, 2), (66, 1)), "dice"),
    "two tiles across": with_loss(lambda: scored((1, 2, 1, 3), (1, 131)), "tversky"),
    "aligned": with_loss(
        lambda: scored((1, 5, 2, 3), (7, 9), channels_last=True, align_corners=True), EVERY_TERM
    ),
    **{name: with_loss(SHAPES[name], "ce+dice") for name in ("shrink", "a class is ignored")},
    **{name: with_loss(SHAPES[name], EVERY_TERM) for name in ("all ignored", "no images")},
    **{
        name: with_loss(LOSSES[name], EVERY_TERM, label_smoothing=0.2, tversky_alpha=0.9)
        for name in ("weights", "zero weights", "ohem least kept", "ohem threshold alone")
    },
    "large logits": with_loss(LOSSES["large logits"], "focal+dice"),
    "gentle focus": with_loss(SHAPES["same size"], "focal", focal_gamma=0.5),
    "points": with_loss(lambda: points(50, 6), "ce+lovasz"),
    "no points": with_loss(lambda: points(0, 6), EVERY_TERM),
}

LABEL_ERRORS = {
    "class count": (
        lambda: with_label(150, torch.uint8, channels_last=True),
        r"target\[1, 4, 7\] is 150, but 150 classes allow 0..149 and ignore_index 255"
        r"\n  2 labels .* start at 1",
    ),
    "negative": (lambda: with_label(-100), r"target\[1, 4, 7\] is -100.*\n.*ignore_index=-100"),
    "wraps to a class in 32 bits": (lambda: with_label(2**32 + 3), "is 4294967299"),
    "wraps to ignore_index in 8 bits": (
        lambda: with_label(255, torch.uint8, ignore_index=-1, ignored=0),
        "is 255.*\n.*ignore_index=255",
    ),
    "float labels": (lambda: Call(maps(1, 3, 2, 2), torch.zeros(1, 4, 4)), "target is torch.float32"),
    "label channel": (
        lambda: Call(maps(1, 3, 2, 2), torch.zeros(1, 1, 4, 4).long()),
        r"target has shape \(1, 1, 4, 4\), but must have shape \(1, H, W\)",
    ),
    "batch sizes": (lambda: Call(maps(2, 3, 2, 2), torch.zeros(1, 4, 4).long()), r"shape \(2, H, W\)"),
    "no classes": (lambda: Call(maps(1, 0, 2, 2), torch.zeros(1, 4, 4).long()), "at least one channel"),
}

SPECS = [
    OpSpec(
        ops.resize_cross_entropy_with_stats,
        reference.resize_cross_entropy_with_stats,
        samples=SHAPES | LOSSES,
        errors={
            **LABEL_ERRORS,
            "bad label with weights": (
                lambda: with_label(10**6, weight=torch.ones(150), ohem_min_kept=3),
                "1000000",
            ),
            "weights": (
                lambda: scored((1, 3, 2, 2), (4, 4), weight=torch.ones(4)),
                r"weight has shape \(4,\)",
            ),
            "threshold": (lambda: scored((1, 3, 2, 2), (4, 4), ohem_threshold=70), "ohem_threshold is 70"),
        },
        aliases=("resize_cross_entropy",),
        other_variants=("150 classes", "ohem least kept"),
    ),
    OpSpec(
        ops.segmentation_loss,
        reference.segmentation_loss,
        samples=SUMS,
        errors={
            "label": (
                lambda: Call(maps(1, 3, 2, 2), torch.full((1, 4, 4), -7), EVERY_TERM, weight=torch.ones(3)),
                r"target\[0, 0, 0\] is -7",
            ),
            "label of a point": (
                lambda: Call(torch.zeros(3, 2), torch.tensor([0, 2**32 + 1, 1]), EVERY_TERM),
                r"target\[1\] is 4294967297",
            ),
            "labels of points": (lambda: Call(torch.zeros(3, 2), torch.zeros(2).long()), r"shape \(3\)"),
            "name": (with_loss(SHAPES["typical"], "ce+dise"), "Did you mean 'dice'"),
            **{
                loss: (with_loss(SHAPES["typical"], loss), "such as 'ce")
                for loss in ("ce+", "dice*3", "-1*ce", "ce+ce", "0*ce")
            },
            "smoothing": (with_loss(SHAPES["typical"], label_smoothing=10), "label_smoothing is 10"),
            "gamma": (with_loss(SHAPES["typical"], focal_gamma=-1), "focal_gamma is -1"),
            "beta": (with_loss(SHAPES["typical"], tversky_beta=0), "tversky_beta is 0"),
        },
    ),
    OpSpec(ops.resize_confusion_matrix, reference.resize_confusion_matrix, SHAPES, LABEL_ERRORS),
    OpSpec(
        ops.resize_argmax,
        reference.resize_argmax,
        samples={name: unlabelled(make) for name, make in SHAPES.items()},
        errors={"size": (lambda: Call(maps(1, 3, 2, 2), (4, -1)), r"size is \(4, -1\)")},
    ),
]

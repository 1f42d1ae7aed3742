from surefoot import ops
from surefoot.ops._depthwise import reference
from tests.ops.specs.resize import maps
from tests.ops.tester.spec import Call, OpSpec


def convolution(shape, size, stride, padding, dilation):
    return Call(maps(*shape, channels_last=True), maps(shape[1], 1, size, size), stride, padding, dilation)


SPECS = [
    OpSpec(
        ops.depthwise_conv,
        reference.depthwise_conv,
        samples={
            "typical": lambda: convolution((2, 8, 3, 4), 3, 1, 1, 1),
            "strided": lambda: convolution((1, 40, 4, 37), 3, 2, 1, 1),
            "dilated": lambda: convolution((1, 3, 6, 9), 5, 1, 8, 4),
            "strided with an unread edge": lambda: convolution((1, 6, 8, 6), 5, 2, 0, 1),
            "even kernel, padded past its reach": lambda: convolution((1, 2, 3, 4), 2, 3, 3, 1),
            "one pixel": lambda: convolution((2, 4, 1, 1), 3, 2, 1, 1),
            "no images": lambda: convolution((0, 4, 3, 3), 3, 1, 1, 1),
        },
        errors={
            "channels": (lambda: Call(maps(1, 4, 3, 3), maps(5, 1, 3, 3), 1, 1, 1), r"shape \(4, 1, 3, 3\)"),
            "stride": (lambda: convolution((1, 4, 3, 3), 3, 0, 1, 1), "stride is 0"),
            "padding": (lambda: convolution((1, 4, 3, 3), 3, 1, (1, 1), 1), r"padding is \(1, 1\)"),
            "too small": (lambda: convolution((1, 4, 2, 9), 3, 1, 0, 1), "as large as the kernel"),
        },
        other_variants=("strided with an unread edge",),
    )
]

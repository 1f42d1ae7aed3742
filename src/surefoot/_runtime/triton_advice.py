"""Where the Triton that matches this torch comes from. It imports neither, so the doctor can use it."""

import sys

# Each minor version of torch is built for one of Triton.
_TRITON_OF_TORCH = {"2.11": "3.6", "2.12": "3.7", "2.13": "3.7", "2.14": "3.8", "2.15": "3.9"}
CHOOSE_A_BUILD = "with the command from pytorch.org/get-started"


def how_to_get_triton(torch_version: str, *, rocm: bool) -> str:
    triton = _TRITON_OF_TORCH.get(".".join(torch_version.split(".")[:2]))
    if sys.platform == "win32":
        start = "torch brings no Triton on Windows:"
        if triton:
            return f'{start} `pip install "triton-windows=={triton}.*"`, or use WSL.'
        return f"{start} install the triton-windows that its README pairs with this torch, or use WSL."
    if rocm:
        return f"Reinstall torch's ROCm build, which brings triton-rocm, {CHOOSE_A_BUILD}."
    return "Reinstall torch, whose CUDA builds for Linux bring the matching Triton."

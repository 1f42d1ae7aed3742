"""Reading pretrained weights from the timm hub or a file, without running code from either."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor

from surefoot._files import user_path
from surefoot.errors import InputError, _unknown_name

_FILE_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".ckpt", ".tar")


def hub_architecture(pretrained: str | PathLike) -> str | None:
    """The architecture in a hub name, or ``None`` for a file."""
    name = _hub_name(pretrained)
    return None if name is None else name.partition(".")[0]


def read_weights(pretrained: str | PathLike) -> dict[str, Tensor]:
    """The tensors, on the CPU."""
    name = _hub_name(pretrained)
    return _read_file(user_path(pretrained)) if name is None else _download(name)


def misfits(weights: Mapping[str, Tensor], wanted: Mapping[str, Tensor]) -> dict[str, str]:
    """What is wrong with each tensor that stops a complete load."""
    faults = {}
    for key, tensor in wanted.items():
        if key not in weights:
            # Older files lack this counter, and nothing reads it.
            if not key.endswith("num_batches_tracked"):
                faults[key] = "is missing"
        elif weights[key].shape != tensor.shape:
            faults[key] = f"has shape {tuple(weights[key].shape)} instead of {tuple(tensor.shape)}"
    return faults | {key: "has no place in it" for key in weights if key not in wanted}


def with_input_channels(
    weights: Mapping[str, Tensor], wanted: Mapping[str, Tensor], channels: int
) -> dict[str, Tensor]:
    """Fit the first layers to `channels` bands. Each answers an image whose bands are equal as it did."""
    fitted = dict(weights)
    for key in weights.keys() & wanted.keys():
        weight, shape = weights[key], wanted[key].shape
        if weight.ndim != 4 or weight.shape == shape or shape != (len(weight), channels, *weight.shape[2:]):
            continue
        if channels < weight.shape[1]:  # The bands that are gone are spread over the rest.
            fitted[key] = weight[:, :channels] + weight[:, channels:].sum(1, keepdim=True) / channels
        else:
            sources = torch.arange(channels, device="cpu") % weight.shape[1]
            fitted[key] = weight[:, sources] / sources.bincount()[sources].view(-1, 1, 1)
    return fitted


def misfit_error(source: str, backbone: str, faults: Mapping[str, str], hint: str) -> InputError:
    key, fault = next(iter(faults.items()))
    others = f", and {len(faults) - 1} more tensors do not fit" if len(faults) > 1 else ""
    problem = f"these weights do not fit {backbone}: {key!r} {fault}{others}"
    return InputError(problem, source=source, argument="pretrained", value=key, hint=hint)


def _hub_name(pretrained: str | PathLike) -> str | None:
    if not isinstance(pretrained, str) or Path(pretrained).is_file() or pretrained.endswith(_FILE_SUFFIXES):
        return None
    name = pretrained.removeprefix("timm/")
    return name if Path(name).name == name else None


def _download(name: str) -> dict[str, Tensor]:
    import timm

    architecture = name.partition(".")[0]
    published = timm.list_pretrained(f"{architecture}.*")
    if not published:
        raise InputError(
            f"timm publishes no weights for {architecture}",
            argument="pretrained",
            value=name,
            hint="Choose another backbone, or pass the path of a file.",
        )
    if name != architecture and name not in published:
        raise _unknown_name("pretrained weights", name, published)
    repository = timm.get_pretrained_cfg(name).hf_hub_id
    try:
        return timm.models.load_state_dict_from_hf(repository, weights_only=True)
    except Exception as error:  # The hub client's errors share no base class across its versions.
        raise InputError(
            f"the download failed ({type(error).__name__})",
            source=repository,
            argument="pretrained",
            value=name,
            hint=f"Check the connection, or fetch model.safetensors from https://huggingface.co/{repository} "
            "and pass its path.",
        ) from error


def _read_file(path: Path) -> dict[str, Tensor]:
    def refusal(problem: str, hint: str) -> InputError:
        return InputError(problem, source=path, argument="pretrained", value=str(path), hint=hint)

    if not path.is_file():
        hint = "Pass a file of the backbone's weights, or a timm hub name such as 'resnet50.a1_in1k'."
        raise refusal("is a folder" if path.is_dir() else "no such file", hint)
    how_to_save = (
        "Download it again, or save the backbone's state_dict() with safetensors or torch.save. "
        "A whole model of mmsegmentation goes through `surefoot import-weights` first."
    )
    try:
        with path.open("rb") as file:
            is_safetensors = file.read(9)[8:] == b"{"  # a length, then JSON; cached files have no suffix
        content = (
            load_file(path) if is_safetensors else torch.load(path, map_location="cpu", weights_only=True)
        )
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise refusal("unreadable, damaged, or holds objects other than tensors", how_to_save) from error
    for wrapper in ("state_dict", "model"):
        if isinstance(content, Mapping) and isinstance(content.get(wrapper), Mapping):
            content = content[wrapper]
    if not isinstance(content, Mapping) or not all(isinstance(value, Tensor) for value in content.values()):
        raise refusal("not a mapping from names to tensors", how_to_save)
    return {str(key).removeprefix("module."): value for key, value in content.items()}

"""The whole command: nothing is written until the checkpoint is known to fit."""

from collections.abc import Sequence
from pathlib import Path

from surefoot._engine.building import model_fact
from surefoot._engine.run_folder import RunFolder
from surefoot._engine.terminal import Terminal
from surefoot.compat._weights import detectors, lidar, segmenters
from surefoot.compat._weights.checkpoint import read_checkpoint
from surefoot.data._report import first_few
from surefoot.errors import InputError, _unknown_name

_CONVERTERS = {
    **dict.fromkeys(("bisenetv2", "fast_scnn", "icnet", "lraspp", "pspnet"), segmenters.convert),
    **dict.fromkeys(("oriented_rcnn", "rtmdet", "rtmdet_rotated"), detectors.convert),
    **dict.fromkeys(("centerpoint", "pointpillars", "second"), lidar.convert),
}


def import_checkpoint(
    model: str, path: Path, out: Path, classes: Sequence[str] | None, *, overwrite: bool
) -> None:
    if model not in _CONVERTERS:
        raise _unknown_name("importable model", model, _CONVERTERS)
    terminal, checkpoint = Terminal(), read_checkpoint(path)
    header, network = _CONVERTERS[model](model, checkpoint, classes, terminal.warn)
    if "model" not in checkpoint.config:
        terminal.warn(f"{path} has no readable config, so its toolbox's usual one is assumed.")

    folder = RunFolder(out)
    folder.spare([path])
    try:
        if folder.model.exists() and not overwrite:
            hint = "Replace it with --overwrite, or choose another --out."
            raise InputError("already holds a run", source=out, hint=hint)
        folder.claim(resume=False, overwrite=overwrite)
        folder.begin(header | {"samples": 0, "imported_from": path.name}, None, fresh=True)
        folder.save_model(header | {"step": 0}, network.state_dict())
    finally:
        folder.release()
    terminal.say(f"Imported {model_fact(model, network, path.name)}. Classes: {first_few(header['classes'])}")
    terminal.say(f"Use {out} with `surefoot eval` or `surefoot predict`, or fine-tune with pretrained={out}")

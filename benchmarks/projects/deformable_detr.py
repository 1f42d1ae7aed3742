"""fundamentalvision/Deformable-DETR: `main.py` trains for an epoch, then scores its checkpoint."""

from pathlib import Path

import torch
from torchvision.models import ResNet50_Weights, resnet50

from benchmarks.projects import Project, last_number, main
from benchmarks.projects.coco import generate_coco


def deformable_detr(project: Project) -> str:
    work = project.work
    generate_coco(work / "coco")
    # It always loads a backbone. One in torch's cache spares the download.
    backbone = work / "hub/checkpoints" / Path(ResNet50_Weights.IMAGENET1K_V1.url).name
    backbone.parent.mkdir(parents=True)
    torch.save(resnet50(zero_init_residual=True).state_dict(), backbone)
    command = ("main.py", "--coco_path", work / "coco", "--output_dir", work, "--device", project.device)
    trained = project.run(*command, "--epochs", 1, TORCH_HOME=work)
    scored = project.run(*command, "--eval", "--resume", work / "checkpoint.pth", TORCH_HOME=work)
    loss, norm = (last_number(rf"Epoch: .*?\s{name}:", trained) for name in ("loss", "grad_norm"))
    return f"loss {loss}, gradient norm {norm}, AR {last_number(r'Recall .* all .*100 ] =', scored)}"


if __name__ == "__main__":
    main({"deformable_detr": deformable_detr})

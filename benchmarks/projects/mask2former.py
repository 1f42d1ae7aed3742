"""facebookresearch/Mask2Former: `train_net.py` takes two steps on COCO's instances, then scores the model.

It catches every error of its compiled attention and goes on in torch, so the calls that return are counted.
"""

import runpy
from importlib.util import find_spec
from pathlib import Path

from benchmarks.projects import Project, last_number, main
from benchmarks.projects.coco import generate_coco

CONFIG = "configs/coco/instance-segmentation/maskformer2_R50_bs16_50ep.yaml"
COUNTING = """
import atexit, runpy, sys
import MultiScaleDeformableAttention as extension

def count(name, function):
    returned = []
    setattr(extension, name, lambda *given: (function(*given), returned.append(1))[0])
    atexit.register(lambda: print(name, "returned", len(returned)))

for name in extension.ms_deform_attn_forward.__name__, extension.ms_deform_attn_backward.__name__:
    count(name, getattr(extension, name))
runpy.run_path("train_net.py", run_name="__main__")
"""


def mask2former(project: Project) -> str:
    work, detectron2 = project.work, Path(find_spec("detectron2").origin).parent
    categories = runpy.run_path(str(detectron2 / "data/datasets/builtin_meta.py"))["COCO_CATEGORIES"]
    generate_coco(
        work / "coco", {each["id"]: each["name"] for each in categories if each["isthing"]}, images=2
    )
    (work / "counting.py").write_text(COUNTING)
    settings = {"OUTPUT_DIR": work, "MODEL.WEIGHTS": "", "SOLVER.MAX_ITER": 2, "SOLVER.IMS_PER_BATCH": 2}
    settings |= {
        "MODEL.RESNETS.NORM": "BN",
        "DATALOADER.NUM_WORKERS": 1,
    }  # Frozen norms need trained weights.
    if project.device == "cpu":
        settings |= {"MODEL.DEVICE": "cpu", "SOLVER.AMP.ENABLED": False}
        settings |= {"INPUT.IMAGE_SIZE": 128, "INPUT.MIN_SIZE_TEST": 128}
    words = [word for pair in settings.items() for word in pair]
    log = project.run(work / "counting.py", "--config-file", CONFIG, *words, DETECTRON2_DATASETS=work)
    calls = [last_number(f"{name} returned", log) for name in ("forward", "backward")]
    if calls != [24, 12]:  # Six layers, in two steps and on two pictures.
        raise RuntimeError(f"attention returned {calls} times, forward and backward")
    loss, recall = last_number("total_loss:", log), last_number(r"Recall .* all .*100 ] =", log)
    return f"loss {loss}, mask AR {recall}, with every attention on our kernels"


if __name__ == "__main__":
    main({"mask2former": mask2former})

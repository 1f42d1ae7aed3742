"""`DEVICE`, from DeepViewAgg's root: train and predict, on a batch with images and on one without."""

import sys
from types import SimpleNamespace

import numpy as np
import torch
from omegaconf import OmegaConf
from torch_geometric.data import Data
from torch_points3d.core import data_transform as cloud_transforms
from torch_points3d.core.data_transform.multimodal import image as image_transforms
from torch_points3d.core.multimodal.data import MMBatch, MMData
from torch_points3d.core.multimodal.image import ImageData, SameSettingImageData
from torch_points3d.models.model_factory import instantiate_model
from torch_points3d.utils.config import hydra_read

VOXEL, SIZE, STEPS = 0.1, (256, 128), 4
SETTINGS = [
    "task=segmentation",
    "data=segmentation/multimodal/kitti360-sparse",
    "models=segmentation/multimodal/sparseconv3d",
    "model_name=Res16UNet34-PointPyramid-early-fromscratch-interpolate",
]


def room(seen: bool) -> MMData:
    """A floor and two walls, each a class, in two panoramas."""
    side = torch.randint(3, (6000,))
    cloud = Data(pos=torch.rand(6000, 3) * 3 * (1 - torch.eye(3)[side]) + torch.rand(6000, 3) / 100, y=side)
    for transform in (
        cloud_transforms.GridSampling3D(VOXEL, quantize_coords=True, mode="last"),
        cloud_transforms.SaveOriginalPosId(key="mapping_index"),
        cloud_transforms.PCAComputePointwise(num_neighbors=20, use_faiss=False),
        cloud_transforms.EigenFeatures(),
    ):
        cloud = transform(cloud)
    cloud.x = cloud.pos[:, 2:].clone()
    poses = {"pos": 1 + torch.rand(2, 3), "opk": torch.zeros(2, 3)}
    images = SameSettingImageData(path=np.array(["", ""]), ref_size=SIZE, proj_upscale=1, **poses)
    for transform in (
        image_transforms.MapImages(voxel=VOXEL, r_max=10, r_min=0.2, exact=True, use_cuda=False),
        image_transforms.NeighborhoodBasedMappingFeatures(k=20, voxel=VOXEL, use_faiss=False),
    ):
        cloud, images = transform(cloud, images)
    images.x = torch.rand(2, 3, *SIZE[::-1])
    return MMData(cloud, image=ImageData([images if seen else images[[]]]))


if __name__ == "__main__":
    torch.manual_seed(0)
    device, config = torch.device(sys.argv[1]), hydra_read(SETTINGS)
    OmegaConf.set_struct(config, False)  # As its `train.py` does.
    model = instantiate_model(
        config, SimpleNamespace(feature_dimension=1, num_classes=3, weight_classes=None)
    )
    model.to(device).instantiate_optimizers(config, device.type == "cuda")
    for seen in (True, False):
        batch, losses = MMBatch.from_mm_data_list([room(seen), room(seen)]), []
        for _ in range(STEPS):
            model.train().set_input(batch.clone(), device)
            model.optimize_parameters(0, 2)
            losses.append(round(model.get_current_losses()["loss_seg"], 3))
        model.eval().set_input(batch.clone(), device)
        with torch.no_grad():
            model.forward()
        scores = model.get_output()
        if scores.shape != (len(batch), 3) or not scores.isfinite().all():
            raise RuntimeError(f"predicted {scores} for {len(batch)} points")
        views = batch.modalities["image"].num_views
        print(
            f"{views} images: losses {losses}, {len(scores)} points labelled on {scores.device}", flush=True
        )

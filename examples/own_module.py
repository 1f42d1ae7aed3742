"""Train, resume and export segmentation_models_pytorch's U-Net, from a torch Dataset with albumentations."""

import albumentations as A
import segmentation_models_pytorch as smp
import torch
from new_dataset import sample

import surefoot


class Balls(torch.utils.data.Dataset):
    def __init__(self, seeds):
        self.seeds = seeds

    def __len__(self):
        return len(self.seeds)

    def __getitem__(self, index):
        return sample(self.seeds[index])  # RGB bytes, and each pixel's class.


def unet():
    return smp.Unet("tu-test_resnet", encoder_weights=None, decoder_channels=[16] * 5, classes=2)


data, run = {"train": Balls(range(32)), "val": Balls(range(32, 36))}, "runs/examples/unet"
augment = A.Compose([A.RandomCrop(32, 32), A.HorizontalFlip(), A.RandomBrightnessContrast()])
settings = {"classes": ["grass", "ball"], "batch_size": 4, "lr": 0.01}
surefoot.train(unet(), data, run, augment, steps=20, overwrite=True, **settings)
scores = surefoot.train(unet(), data, run, augment, steps=40, resume=True, **settings)
print(f"mIoU {scores['miou']:.0f}, in {surefoot.load(run, model=unet()).export(f'{run}/model.onnx')}")

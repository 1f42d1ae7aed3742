"""The settings that every task shares."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from surefoot._files import cache_folder, user_path
from surefoot.errors import InputError

Switch = Literal["auto"] | bool

# Changing these on resume leaves the result as it would have been.
HARMLESS_TO_CHANGE = frozenset(
    {"checkpoint_every", "eval_every", "log_every", "workers", "cuda_graph", "decoded_cache"}
)


@dataclass(frozen=True)
class TrainSettings:
    """docs/training.md says what each means."""

    steps: int | None = field(default=None, metadata={"min": 1})
    epochs: float = field(default=100.0, metadata={"above": 0})
    batch_size: int = field(default=16, metadata={"min": 1})
    seed: int = field(default=0, metadata={"min": 0, "max": 2**63 - 1})

    optimizer: Literal["adamw", "sgd"] = "adamw"
    lr: float = field(default=1e-3, metadata={"above": 0})
    weight_decay: float = field(default=0.05, metadata={"min": 0})
    momentum: float = field(default=0.9, metadata={"min": 0, "max": 0.9999})
    schedule: Literal["cosine", "poly", "constant"] = "cosine"
    warmup: float = field(default=0.05, metadata={"min": 0, "max": 1})
    clip_norm: float | None = field(default=None, metadata={"above": 0})

    precision: Literal["auto", "bf16", "float32"] = "auto"
    cuda_graph: Switch = "auto"
    cudnn_benchmark: bool = False
    workers: int | None = field(default=None, metadata={"min": 0})
    decoded_cache: str | None = "auto"

    checkpoint_every: int = field(default=1000, metadata={"min": 1})
    eval_every: int | None = field(default=None, metadata={"min": 0})
    log_every: int = field(default=20, metadata={"min": 1})

    def total_steps(self, samples: int) -> int:
        """`steps`, or else `epochs` passes over the training samples."""
        return self.steps or math.ceil(self.epochs * samples / self.batch_size)

    def cache(self, name: str) -> Path | None:
        """The folder that `decoded_cache` names. For "auto", it is `name` in Surefoot's cache."""
        if self.decoded_cache == "auto":
            return cache_folder() / name
        return user_path(self.decoded_cache) if self.decoded_cache else None


def check_rising(name: str, ends: tuple[float, float]) -> None:
    if ends[0] > ends[1]:
        raise InputError(f"{name} is {ends}, but its smaller end must come first", argument=name)

"""The optimizer and its schedule. The learning rate is a function of the step, so it has no state."""

import math
from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn

from surefoot._engine.settings import TrainSettings
from surefoot._runtime.internals import allow_uncaptured_steps, skip_steps_while


def learning_rate(settings: TrainSettings, step: int, steps: int) -> float:
    """The rate for `step`, counted from 0: a linear rise, then the decay."""
    rising = round(settings.warmup * steps)
    if step < rising:
        return settings.lr * (step + 1) / rising
    done = (step - rising) / (steps - rising)
    shapes = {"cosine": (1 + math.cos(math.pi * done)) / 2, "poly": (1 - done) ** 0.9, "constant": 1.0}
    return settings.lr * shapes[settings.schedule]


class Optimizer:
    """A fused torch optimizer that a CUDA graph can hold, with its state keyed by parameter name."""

    def __init__(self, model: nn.Module, settings: TrainSettings, lr_scale: Callable[[str], float]) -> None:
        self._parameters = {name: value for name, value in model.named_parameters() if value.requires_grad}
        self._clip_norm = settings.clip_norm
        device = next(iter(self._parameters.values())).device
        self._on_gpu = device.type == "cuda"

        members: dict[tuple[float, float], list[nn.Parameter]] = {}
        for name, parameter in self._parameters.items():
            decay = settings.weight_decay if parameter.ndim > 1 else 0.0  # Norms and biases are spared.
            members.setdefault((lr_scale(name), decay), []).append(parameter)
        groups = [
            {
                "params": parameters,
                "lr": torch.zeros((), device=device) if self._on_gpu else 0.0,
                "lr_scale": scale,
                "weight_decay": decay,
            }
            for (scale, decay), parameters in members.items()
        ]
        self._inner: torch.optim.Optimizer
        if settings.optimizer == "adamw":
            betas = (settings.momentum, 0.999)
            self._inner = torch.optim.AdamW(groups, betas=betas, fused=True, capturable=self._on_gpu)
        else:
            self._inner = torch.optim.SGD(groups, momentum=settings.momentum, fused=True)
        allow_uncaptured_steps(self._inner)  # The first steps run before capture on purpose.
        self._halted = torch.zeros((), dtype=torch.float32, device=device)
        skip_steps_while(self._inner, self._halted)

    @property
    def halted(self) -> bool:
        """Whether a step was not finite. The weights then stay as that step found them."""
        return bool(self._halted)

    def set_rate(self, rate: float) -> None:
        for group in self._inner.param_groups:
            if self._on_gpu:
                group["lr"].fill_(rate * group["lr_scale"])
            else:
                group["lr"] = rate * group["lr_scale"]

    def step(self, loss: Tensor) -> Tensor:
        """Apply and drop the gradients. Returns their norm before clipping."""
        gradients = [value.grad for value in self._parameters.values() if value.grad is not None]
        norm = nn.utils.get_total_norm(gradients, foreach=True)
        self._halted.masked_fill_(~(norm + loss.detach()).isfinite(), 1)
        if self._clip_norm:
            nn.utils.clip_grads_with_norm_(self._parameters.values(), self._clip_norm, norm, foreach=True)
        self._inner.step()
        self._inner.zero_grad()
        return norm

    def state(self) -> dict[str, Tensor]:
        return {
            f"{name}/{key}": value
            for name, parameter in self._parameters.items()
            for key, value in self._inner.state.get(parameter, {}).items()
            if value is not None
        }

    def restore(self, state: Mapping[str, Tensor]) -> None:
        for path, value in state.items():
            name, _, key = path.rpartition("/")
            parameter = self._parameters[name]
            # Fused kernels walk raw memory, so moments must be laid out as their parameter is.
            placed = value.to(parameter.device) if key == "step" else torch.empty_like(parameter).copy_(value)
            self._inner.state[parameter][key] = placed

"""Updating the weights: the schedule, the optimizer with its loss scale, and the weights' moving average."""

import math
from collections.abc import Container, Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from surefoot._engine.settings import Settings
from surefoot._runtime.internals import allow_uncaptured_steps, skip_steps_while, unscale_steps_by

_FIRST_LOSS_SCALE, _LARGEST_LOSS_SCALE = 2.0**14, 2.0**24
_STEPS_TO_DOUBLE_SCALE = 2000
_SCALER = "loss_scaler"


def learning_rate(settings: Settings, step: int, steps: int) -> float:
    """The rate for `step`, counted from 0: a linear rise, then the decay."""
    rising = round(settings.warmup * steps)
    if step < rising:
        return settings.lr * (step + 1) / rising
    done = (step - rising) / (steps - rising)
    shapes = {"cosine": (1 + math.cos(math.pi * done)) / 2, "poly": (1 - done) ** 0.9, "constant": 1.0}
    least = min(settings.min_lr, settings.lr)
    return least + (settings.lr - least) * shapes[settings.schedule]


def layer_depths(model: nn.Module) -> dict[nn.Parameter, int]:
    """How many layers lie above each parameter of the first timm network in `model`, as timm groups them."""
    for module in model.modules():
        if callable(matcher := getattr(module, "group_matcher", None)):
            from timm.models import group_parameters

            layers = group_parameters(module, matcher(), return_values=True)
            return {one: max(layers) - layer for layer, members in layers.items() for one in members}
    return {}


class Optimizer:
    """A fused torch optimizer that a CUDA graph can hold, with its state keyed by parameter name."""

    def __init__(self, model: nn.Module, settings: Settings, backbone: Container[nn.Parameter] = ()) -> None:
        self._parameters = {name: value for name, value in model.named_parameters() if value.requires_grad}
        self._clip_norm = settings.clip_norm
        device = next(iter(self._parameters.values())).device
        self._on_gpu = device.type == "cuda"

        depths = layer_depths(model) if settings.layer_decay != 1 else {}
        members: dict[tuple[float, float], list[nn.Parameter]] = {}
        for parameter in self._parameters.values():
            # No weight decay on normalisation layers and biases.
            decay = settings.weight_decay if parameter.ndim > 1 else 0.0
            scale = float(settings.backbone_lr_scale) if parameter in backbone else 1.0
            scale *= settings.layer_decay ** depths.get(parameter, 0)
            members.setdefault((scale, decay), []).append(parameter)
        # The groups' rates are views of one tensor, so that setting them all takes one launch.
        self._scales = torch.tensor([scale for scale, _ in members], dtype=torch.float64, device=device)
        self._rates = torch.zeros(len(members), device=device)
        groups = [
            {
                "params": parameters,
                "lr": rate if self._on_gpu else 0.0,
                "lr_scale": scale,
                "weight_decay": decay,
            }
            for rate, ((scale, decay), parameters) in zip(self._rates, members.items(), strict=True)
        ]
        self._inner: torch.optim.Optimizer
        if settings.optimizer == "adamw":
            betas = (settings.momentum, 0.999)
            self._inner = torch.optim.AdamW(groups, betas=betas, fused=True, capturable=self._on_gpu)
        else:
            self._inner = torch.optim.SGD(groups, momentum=settings.momentum, fused=True)
        allow_uncaptured_steps(self._inner)  # The first steps run before capture on purpose.
        self._halted = torch.zeros((), dtype=torch.float32, device=device)
        self._scaler = None
        if settings.arithmetic(device, training=True) == "float16":
            self._scaler = _LossScaler(device)
            unscale_steps_by(self._inner, self._scaler.scale)
            if settings.optimizer == "sgd" and settings.momentum:
                # If the first step overflowed, torch would leave these as empty memory.
                for parameter in self._parameters.values():
                    self._inner.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
        skip_steps_while(self._inner, self._scaler.skipping if self._scaler else self._halted)

    @property
    def halted(self) -> bool:
        """Whether a step was not finite. The weights then stay as that step found them."""
        return bool(self._halted)

    def set_rate(self, rate: float) -> None:
        if self._on_gpu:
            torch.mul(self._scales, rate, out=self._rates)
        else:
            for group in self._inner.param_groups:
                group["lr"] = rate * group["lr_scale"]

    def backward(self, loss: Tensor, fraction: float = 1.0) -> None:
        """Add the gradients of `fraction` times `loss`."""
        if fraction != 1 or self._scaler:  # Otherwise `step` sees the same loss, at no cost.
            self._halted.masked_fill_(~loss.detach().isfinite(), 1)
        if self._scaler:
            loss = loss * self._scaler.scale
        (loss if fraction == 1 else loss * fraction).backward()

    def step(self, loss: Tensor, *, keep_gradients: bool = False) -> dict[str, Tensor]:
        """Apply the gradients, then drop or zero them. The norm that it returns is before clipping."""
        gradients = [value.grad for value in self._parameters.values() if value.grad is not None]
        norm = nn.utils.get_total_norm(gradients, foreach=True)
        if self._scaler:
            norm = self._scaler.judge(norm, self._halted)
        self._halted.masked_fill_(~(norm + loss.detach()).isfinite(), 1)
        if self._clip_norm:
            nn.utils.clip_grads_with_norm_(self._parameters.values(), self._clip_norm, norm, foreach=True)
        self._inner.step()
        self._inner.zero_grad(set_to_none=not keep_gradients)
        return {"gradient_norm": norm} | ({"loss_scale": self._scaler.update()} if self._scaler else {})

    def allocate_gradients(self) -> None:
        for parameter in self._parameters.values():
            parameter.grad = torch.zeros_like(parameter)

    def state(self) -> dict[str, Tensor]:
        return {
            f"{name}/{key}": value
            for name, parameter in self._parameters.items()
            for key, value in self._inner.state.get(parameter, {}).items()
            if value is not None
        } | {f"{_SCALER}/{key}": value for key, value in (self._scaler.state if self._scaler else {}).items()}

    def restore(self, state: Mapping[str, Tensor]) -> None:
        for path, value in state.items():
            name, _, key = path.rpartition("/")
            if name == _SCALER:
                if self._scaler:
                    self._scaler.state[key].copy_(value)
                continue
            if (parameter := self._parameters.get(name)) is None:  # It has been frozen since.
                continue
            # Fused kernels walk raw memory, so moments must be laid out as their parameter is.
            placed = value.to(parameter.device) if key == "step" else torch.empty_like(parameter).copy_(value)
            self._inner.state[parameter][key] = placed


class _LossScaler:
    """Keeps float16 gradients in range. Unlike torch's, it leaves the optimizer's skipping for us to extend.

    Attributes:
        skipping: 1 while the optimizer must not update.
    """

    def __init__(self, device: torch.device) -> None:
        self.scale, self._good_steps, self.skipping = (
            torch.tensor(value, dtype=torch.float32, device=device) for value in (_FIRST_LOSS_SCALE, 0, 0)
        )
        self.state = {"scale": self.scale, "good_steps": self._good_steps}

    def judge(self, scaled_norm: Tensor, halted: Tensor) -> Tensor:
        """The true norm, or 0 for an overflow that a lower scale may cure. Other faults stay faults."""
        overflow = ~scaled_norm.isfinite()
        self.skipping.copy_(torch.maximum(halted, overflow))
        return torch.where(overflow & (self.scale > 1), 0, scaled_norm / self.scale)

    def update(self) -> Tensor:
        """Halve the scale after an overflow, and double it after a long run of good steps."""
        self._good_steps.add_(1).mul_(1 - self.skipping)
        due = self._good_steps >= _STEPS_TO_DOUBLE_SCALE
        self._good_steps.masked_fill_(due, 0)
        return self.scale.mul_((1 + due) / (1 + self.skipping)).clamp_(1, _LARGEST_LOSS_SCALE)


def _is_averaged(value: Tensor) -> bool:
    """Not a counter, nor a mask of infinities."""
    return value.is_floating_point() and bool(value.isfinite().all())


class MovingAverage:
    """An exponential moving average of a model's floating-point weights and buffers."""

    def __init__(self, model: nn.Module, decay: float) -> None:
        # A tensor with two names, as tied weights have, must be averaged and swapped only once.
        named = {id(value): (name, value) for name, value in model.state_dict(keep_vars=True).items()}
        self._live = {name: value.detach() for name, value in named.values() if _is_averaged(value)}
        self._weights, self._decay = {name: value.clone() for name, value in self._live.items()}, decay

    def update(self, done: int) -> None:
        """The decay starts low, so that the first weights are soon forgotten."""
        average = get_ema_multi_avg_fn(min(self._decay, done / (done + 9)))
        average(list(self._weights.values()), list(self._live.values()), None)

    def restore(self, weights: Mapping[str, Tensor]) -> None:
        """A run that had no average so far starts one from its present weights."""
        for name, value in self._weights.items():
            value.copy_(weights.get(name, self._live[name]))

    def apply(self) -> None:
        """Give the model the average. It is copied in place, since CUDA graphs hold the addresses."""
        for name, value in self._live.items():
            value.copy_(self._weights[name])

    @contextmanager
    def applied(self) -> Iterator[None]:
        kept = {name: value.clone() for name, value in self._live.items()}
        try:
            self.apply()
            yield
        finally:
            for name, value in self._live.items():
                value.copy_(kept[name])

"""An optimizer on `opkit.adamw_step`."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from opkit.errors import InputError, UsageError
from opkit.ops.adamw_step.mod import adamw_step

_UNSUPPORTED = "amsgrad", "maximize", "differentiable"


class AdamW(torch.optim.Optimizer):
    """torch.optim.AdamW in a few launches for each group. Each of the two loads the other's state.

    It counts steps on the host, so a CUDA graph cannot capture it. For that, call `opkit.adamw_step` with tensors.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
    ) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay})

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        _check(self.defaults | param_group)
        super().add_param_group(param_group)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for group in state_dict["param_groups"]:
            _check(group)
        super().load_state_dict(state_dict)
        for state in self.state.values():
            if "step" in state:  # torch's fused form keeps it on the GPU
                state["step"] = torch.tensor(float(state["step"]), dtype=torch.float32, device="cpu")

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            raise UsageError("AdamW: a CUDA graph would repeat one step number; call opkit.adamw_step with a tensor")
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            alike = defaultdict(list)  # a parameter that has missed a gradient is at an earlier step
            for param in group["params"]:
                if param.grad is not None:
                    alike[self._state_of(param)["step"].item(), param.device].append(param)
            for (done, _), params in alike.items():
                steps, means, squares = (
                    [self.state[p][key] for p in params] for key in ("step", "exp_avg", "exp_avg_sq")
                )
                options = {key: group[key] for key in ("lr", "betas", "eps", "weight_decay")}
                adamw_step(params, [param.grad for param in params], means, squares, done + 1, **options)
                for step in steps:
                    step.fill_(done + 1)
        return loss

    def _state_of(self, param: Tensor) -> dict[str, Tensor]:
        state: dict[str, Tensor] = self.state[param]
        if not state:
            step = torch.zeros((), dtype=torch.float32, device="cpu")
            state.update(step=step, exp_avg=torch.zeros_like(param), exp_avg_sq=torch.zeros_like(param))
        return state


def _check(group: dict[str, Any]) -> None:
    if chosen := [name for name in _UNSUPPORTED if group.get(name)]:
        raise InputError(f"AdamW: {chosen[0]}=True is not supported")
    if group["weight_decay"] and not group.get("decoupled_weight_decay", True):
        raise InputError("AdamW: this group is of Adam, whose weight decay is another")
    if not all(0 <= beta < 1 for beta in group["betas"]) or min(group["lr"], group["eps"], group["weight_decay"]) < 0:
        raise InputError("AdamW: each beta must lie in [0, 1), and lr, eps and weight_decay may not be negative")

"""Muon for the hidden matrices, and AdamW for everything else.

torch.optim.Muon orthogonalizes one matrix at a time in bf16, which most CPUs only emulate.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from pipeline.model.kernels.cpu_layers import multiply_transposed

MAX_STACK_ELEMENTS = 1 << 24  # on a GPU, matrices of equal shape are orthogonalized in batches of up to this size
# Each iteration applies the polynomial a x + b x³ + c x⁵ to the singular values.
_COEFFICIENTS = {
    "newton_schulz": [(3.4445, -4.7750, 2.0315)] * 5,  # from Keller Jordan
    # The minimax polynomials of Amsel et al., 2025. These map [0.02, 1] into [0.88, 1.1].
    "polar_express": [(7.6346, -21.4634, 15.4601), (3.1834, -2.3403, 0.4770), (2.1963, -1.5471, 0.3908)],
}
_ROUNDING_MARGIN = 1.02  # the polynomials diverge above 1, and bf16 rounds the norm
_ADAMW_UPDATE_RMS = 0.2


class Muon(torch.optim.Optimizer):
    """Applies Muon to parameter groups whose `role` is "matrix", and AdamW to the others."""

    def __init__(
        self,
        groups: Iterable[dict[str, Any]],
        lr: float,
        momentum: float,
        betas: list[float],
        eps: float,
        weight_decay: float,
        orthogonalization: str = "newton_schulz",
    ) -> None:
        self._orthogonalization = orthogonalization
        super().__init__(
            groups, {"lr": lr, "momentum": momentum, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        )

    @staticmethod
    def estimate_memory(sizes: dict[str, list[int]], device: str) -> tuple[float, float]:
        state_bytes = sum(sum(role_sizes) * (4 if role == "matrix" else 8) for role, role_sizes in sizes.items())
        return state_bytes, 20 * max(*sizes.get("matrix", [0]), 0 if device == "cpu" else MAX_STACK_ELEMENTS)

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
            (self._step_muon if group["role"] == "matrix" else self._step_adamw)(parameters, group)

    def _step_muon(self, parameters: list[Tensor], group: dict[str, Any]) -> None:
        buckets = defaultdict(list)
        for parameter in parameters:
            buckets[parameter.shape].append(parameter)
        for shape, bucket in buckets.items():
            world_size = bucket[0].device_mesh.size() if hasattr(bucket[0], "device_mesh") else 1
            stack_size = world_size * (max(1, MAX_STACK_ELEMENTS // shape.numel()) if bucket[0].is_cuda else 1)
            for start in range(0, len(bucket), stack_size):
                stack = bucket[start : start + stack_size]
                directions = [self._apply_nesterov(parameter, group["momentum"]) for parameter in stack]
                updates = _compute_updates(directions, self._orthogonalization)
                for parameter, update in zip(stack, updates, strict=True):
                    parameter.mul_(1 - group["lr"] * group["weight_decay"])
                    parameter.add_(update, alpha=-group["lr"] * _ADAMW_UPDATE_RMS * max(shape) ** 0.5)

    def _apply_nesterov(self, parameter: Any, momentum: float) -> Tensor:
        state = self.state[parameter]
        if not state:
            state["momentum"] = torch.zeros_like(parameter)
        return parameter.grad.lerp(state["momentum"].lerp_(parameter.grad, 1 - momentum), momentum)

    def _step_adamw(self, parameters: list[Any], group: dict[str, Any]) -> None:
        for parameter in parameters:
            if not self.state[parameter]:
                moments = {name: torch.zeros_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
                self.state[parameter] = {"step": torch.zeros((), device=parameter.device), **moments}
        exp_avgs, exp_avg_sqs, steps = (
            [self.state[p][name] for p in parameters] for name in ("exp_avg", "exp_avg_sq", "step")
        )
        adamw(
            parameters,
            [parameter.grad for parameter in parameters],
            exp_avgs,
            exp_avg_sqs,
            [],
            steps,
            fused=True,
            amsgrad=False,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            lr=group["lr"],
            weight_decay=group["weight_decay"],
            eps=group["eps"],
            maximize=False,
        )


def _compute_updates(directions: list[Any], method: str) -> Iterable[Tensor]:
    prototype = directions[0]
    if not (prototype.is_cuda or hasattr(prototype, "device_mesh")):
        return (orthogonalize(direction, method) for direction in directions)
    stack: Any = torch.stack([direction.bfloat16() for direction in directions] if prototype.is_cuda else directions)
    if not hasattr(prototype, "device_mesh"):
        return orthogonalize(stack, method)
    from torch.distributed.tensor import DTensor, Shard

    # Each matrix is sharded by rows. Redistribute so that each rank holds full matrices, then shard by rows again.
    local_updates = orthogonalize(stack.redistribute(placements=[Shard(0)]).to_local(), method).contiguous()
    result = DTensor.from_local(local_updates, stack.device_mesh, [Shard(0)], shape=stack.shape, stride=stack.stride())
    return result.redistribute(placements=[Shard(1)]).unbind()


def orthogonalize(matrices: Tensor, method: str) -> Tensor:
    """Bring the singular values of a matrix, or a batch of matrices, near 1."""
    matmul_transposed = multiply_transposed if matrices.dim() == 2 else lambda left, right: left @ right.mT
    is_tall = matrices.shape[-2] > matrices.shape[-1]
    iterate = (matrices.mT if is_tall else matrices).contiguous()
    iterate = iterate / (torch.linalg.matrix_norm(iterate, keepdim=True) + 1e-12)
    for index, (linear, cubic, quintic) in enumerate(_COEFFICIENTS[method]):
        gram = matmul_transposed(iterate, iterate)
        squared_gram = matmul_transposed(gram, gram)
        if index == 0 and method == "polar_express":
            # The Schatten 8-norm bounds the largest singular value more tightly, which saves iterations.
            scale = (torch.linalg.matrix_norm(squared_gram, keepdim=True) + 1e-12) ** -0.25 / _ROUNDING_MARGIN
            iterate, gram, squared_gram = iterate * scale, gram * scale**2, squared_gram * scale**4
        factor = squared_gram.mul_(quintic).add_(gram, alpha=cubic)
        factor.diagonal(dim1=-2, dim2=-1).add_(linear)
        iterate = matmul_transposed(factor, iterate.mT)
    return iterate.mT if is_tall else iterate

"""What torch's tools need to be told about an op: selective checkpointing, the FLOP counter and the ONNX exporter."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from opkit.backends.torch_private import dispatch_modes


def exports_onnx() -> bool:
    """ONNX has no operator for an op, so it gets the formula."""
    return "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()


@contextmanager
def shown_to_policies(private: Any, public: Any) -> Iterator[None]:
    """A policy for selective checkpointing names the public operator, so it is asked about that one."""

    def ask(policy: Callable[..., Any], context: Any, operator: Any, *args: Any, **kwargs: Any) -> Any:
        return (
            policy(context, public, *args[:-1]) if operator is private else policy(context, operator, *args, **kwargs)
        )

    policies = [(mode, mode.policy_fn) for mode in dispatch_modes() if hasattr(mode, "policy_fn")]
    for mode, policy in policies:
        mode.policy_fn = partial(ask, policy)
    try:
        yield
    finally:
        for mode, policy in policies:
            mode.policy_fn = policy


def teach_flop_counters(formulas: Mapping[Any, Callable[..., int]]) -> None:
    """A counter copies torch's table when it is made, which may be before the op is loaded. So each is told here."""
    for mode in dispatch_modes():
        if (table := getattr(getattr(mode, "counter", None), "flop_registry", None)) is not None:
            for operator, formula in formulas.items():
                table.setdefault(operator.overloadpacket, formula)

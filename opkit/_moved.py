"""Released module paths whose code now lies elsewhere. Importing one gives the names in its successors."""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType

MOVED = {
    "core.abi": ["core.kernel.abi", "core.declare.dtypes"],
    "core.axes": ["core.kernel.geometry"],
    "core.custom.spec": ["core.declare.tensors"],
    "core.domains": ["core.declare.domains"],
    "core.layout": ["core.declare.layout"],
    "core.packages": ["core.folder.packages"],
    "core.products": ["kernels.products"],
    "core.rounding": ["core.formula.rounding"],
    "core.rowwise.roles": ["core.declare.tensors"],
    "core.scaffold": ["core.folder.scaffold"],
    "core.source": ["core.folder.source"],
    "core.workload": ["core.declare.workload"],
    "ops.attention_core.operands": ["kernels.attention.operands"],
    "ops.attention_core.shapes": ["kernels.attention.shapes"],
    "ops.attention_core.tiling": ["kernels.attention.tiling"],
    "ops.pass_messages.formulas": ["kernels.messages.formulas"],
    "ops.pass_messages.tiling": ["kernels.messages.tiling"],
    "ops.triangle_multiplicative_update.fused": ["_released.multiplication.fused"],
    "ops.triangle_multiplicative_update.precision": ["kernels.multiplication.precision"],
    "ops.triangle_multiplicative_update.problem": ["_released.multiplication.problem"],
    "ops.triangle_multiplicative_update.staged": ["_released.multiplication.staged"],
}
RENAMED = {"Role": "TensorSpec", "Shaped": "TensorSpec"}


class _Forwarder:
    """A finder and loader. It has no base class, because importlib.abc would slow `import opkit` down."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        is_moved = name.startswith("opkit.") and name.removeprefix("opkit.") in MOVED
        return ModuleSpec(name, self) if is_moved else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        names = vars(module)
        for path in MOVED[module.__name__.removeprefix("opkit.")]:
            names |= {name: value for name, value in vars(import_module(f"opkit.{path}")).items() if name[:2] != "__"}
        names |= {old: names[new] for old, new in RENAMED.items() if new in names}


sys.meta_path.append(_Forwarder())

"""The torch operators that ops own: their namespaces, their schemas, and what runs when one is called."""

import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.compiler import config
from torch.library import Library

import opkit
from opkit.backends import replay, torch_private
from opkit.backends.torch_versions import KEEPS_STRIDES
from opkit.core.declare.declaration import Declaration
from opkit.core.declare.domains import Choice, Domain, Flag, Integers
from opkit.core.folder.source import Source, enclosing_packages, is_op_name, path_tag

registering = threading.RLock()  # held while an op claims its names and defines its operators


class Kernels(NamedTuple):
    """What torch calls for one operator. One that runs below autograd has only the first two."""

    real: Callable[..., Any]
    fake: Callable[..., Any]
    autograd: Callable[..., Any] | None = None
    vmap: Callable[..., Any] | None = None
    autocast: Callable[..., Any] | None = None


class _Operator:
    """Loading its folder again gives it new `kernels`."""

    def __init__(self, namespace: str, name: str, signature: str, kernels: Kernels) -> None:
        self.signature, self.kernels = signature, kernels
        self.library = library = Library(namespace, "FRAGMENT")
        library.define(name + signature, tags=(torch.Tag.pt2_compliant_tag, KEEPS_STRIDES))
        self.overload = overload = getattr(getattr(torch.ops, namespace), name).default
        library.impl(overload, self._route("real"), "CompositeExplicitAutograd")
        torch.library.register_fake(overload, self._fake, lib=library)
        replay.inlined[overload] = self._route("real")
        if kernels.autograd:
            library.impl(overload, self._route("autograd"), "Autograd")
            torch.library.register_vmap(overload, self._route("vmap"), lib=library)
            for key in ("AutocastCPU", "AutocastCUDA"):
                library.impl(overload, self._route("autocast"), key)

    def _fake(self, *args: Any) -> Any:
        if torch_private.mutates(self.overload):  # tracing comes before Inductor reads its table
            torch_private.order_reads_before_writes(self.overload)
        return self.kernels.fake(*args)

    def _route(self, kernel: str) -> Callable[..., Any]:
        return lambda *args: getattr(self.kernels, kernel)(*args)


_owners: dict[tuple[str, str], Path] = {}
_operators: dict[tuple[str, str], _Operator] = {}
digests: dict[Path, str] = {}  # of each folder as it was last loaded


def define(namespace: str, name: str, arguments: list[str], returns: str, kernels: Kernels) -> Any:
    key, signature = (namespace, name), f"({', '.join(arguments)}) -> {returns}"
    if key in _operators and _operators[key].signature != signature:
        torch_private.destroy_library(_operators.pop(key).library)
    if key not in _operators:
        _operators[key] = _Operator(*key, signature, kernels)
    _operators[key].kernels = kernels
    return _operators[key].overload


def tensor_type(op: Declaration, name: str) -> str:
    if name in op.mutates:
        return f"Tensor(a{op.mutates.index(name)}!)"
    return "Tensor?" if op.tensors[name].optional else "Tensor"


def schema_type(domain: Domain) -> str:
    if isinstance(domain, Choice | Flag) or (isinstance(domain, Integers) and domain.static):
        return type(domain.example).__name__
    return "SymInt" if isinstance(domain, Integers) else "Scalar"  # int and float would fix a symbol to its first value


def claim_namespace(source: Source) -> str:
    """A package's ops go under its name, and loose ones under opkit_local. The second of a name gets its own."""
    if source.namespace:  # it holds a hash, which also keeps torch.compile's caches apart
        return source.namespace
    packages = [path.name for path in enclosing_packages(source.folder)]
    namespace = "__".join(packages[:-1] if packages[1:] == ["ops"] else packages)
    if not is_op_name(namespace):
        namespace = "opkit_local"
    if _owners.get((namespace, source.name), source.folder) != source.folder or _is_foreign(namespace, source.name):
        namespace = f"{namespace}_{path_tag(source.folder)}"
    _owners[namespace, source.name], digests[source.folder] = source.folder, source.digest
    return namespace


def _is_foreign(namespace: str, name: str) -> bool:
    """Whether something other than opkit has this name, as `torch.ops.x.name` itself does."""
    return (namespace, name) not in _owners and hasattr(getattr(torch.ops, namespace), name)


def tag_compile_cache() -> None:
    """torch.compile's disk cache knows the public operator by name alone, and would keep an old backward.

    The tag belongs to a thread, so it is set when an op is traced, which comes before the cache is asked.
    """
    others = [part for part in config.cache_key_tag.split("|") if part and not part.startswith("opkit-")]
    ours = "-".join(("opkit", opkit.__version__, *sorted(digests.values())))
    config.cache_key_tag = "|".join((*others, ours))

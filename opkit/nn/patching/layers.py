"""opkit's other layers and its blocks, behind the calling conventions of the modules that they replace.

Each is mixed into its host's class. So `isinstance` still finds the blocks, to shard or checkpoint them.
"""

from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from opkit import dropout_add
from opkit.backends.torch_private import has_hooks
from opkit.nn.adaptive_norm import adaptive_norm
from opkit.nn.layer_inputs import at_least_fp32, in_own_dtype
from opkit.nn.outer_product import outer_product_mean
from opkit.nn.pair_averaging import pair_weighted_average
from opkit.nn.pair_bias_attention import Attending, biased_attention, msa_attention
from opkit.nn.parts import Parts, as_layer, within
from opkit.nn.patching.modules import HostArguments, PatchedAttention, PatchedMultiplication, at
from opkit.nn.precision import product_dtype, under_autocast
from opkit.nn.token_blocks import token_block
from opkit.nn.transitions import conditioned_feed_forward, feed_forward

Given = Mapping[str, Any]
"""A call's arguments, under opkit's names. Those that the host lacks have their plain values."""


class Step(NamedTuple):
    """One submodule, as `patch` found it."""

    parent: int  # 0 for the layer itself, else that submodule's place in the route, from 1
    name: str
    kind: Any  # a class with its forward
    role: str | None


class PatchedLayer(HostArguments, nn.Module):
    host_classes: ClassVar[tuple[type, type]]
    host_layer: Any  # the description
    host_roles: Mapping[str, str]  # the path of each part
    host_route: tuple[Step, ...] | None  # None where the GPU is too old
    attending: Attending | None = None

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        bound = self._bind(args, kwargs)
        given = {**self.host_layer.OPTIONS, **{meaning: bound[name] for meaning, name in self.host_names.items()}}
        if (parts := self._unaltered_parts()) is None or self._is_foreign(given):
            return super().forward(*args, **kwargs)
        return self._result(parts, given)

    def _unaltered_parts(self) -> Parts | None:
        """None if a submodule has since been hooked, wrapped or replaced. The host's own forward then calls it."""
        if self.host_route is None:
            return None
        found, parts = [self], {}
        for parent, name, kind, role in self.host_route:
            part: Any = getattr(found[parent], name)
            if getattr(type(part), "forward", None) is not kind.forward or has_hooks(part) or "forward" in vars(part):
                return None
            found.append(part)
            if role is not None:
                parts[role] = part
        return parts

    def _is_foreign(self, given: Given) -> bool:
        """Whether only the host's forward knows what this call should do."""
        return False

    def _result(self, parts: Parts, given: Given) -> Any:
        raise NotImplementedError

    def _how(self, given: Given) -> Attending:
        assert self.attending is not None
        window = (given["n_queries"], given["n_keys"]) if given["n_queries"] and given["n_keys"] else None
        in_fp32 = self.attending.in_fp32 or bool(given["in_fp32"])
        return Attending(*self.attending[:2], window, bool(given["normalized"]), given["repeats"], in_fp32)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """The mixed class has no name by which pickle could find it."""
        return _blank, self.host_classes, self.__getstate__()  # type: ignore[no-untyped-call]


_mixed: dict[tuple[type, type], type[PatchedLayer]] = {}


def mixed(layer: type, host: type) -> type[PatchedLayer]:
    if (bases := (layer, host)) not in _mixed:
        _mixed[bases] = type(f"Patched{host.__name__}", bases, {"host_classes": bases, "__module__": __name__})
    return _mixed[bases]


def _blank(layer: type, host: type) -> PatchedLayer:
    return object.__new__(mixed(layer, host))


class PatchedTransition(PatchedLayer):
    def _result(self, parts: Parts, given: Given) -> Tensor:
        x, mask, when = given["x"], given["mask"], self.host_layer.keeps_dtype
        update = as_layer(feed_forward, [x, mask], parts)
        if mask is not None:
            return update
        return update.to(x.dtype if when == "always" or (when != "never" and not self.training) else product_dtype(x))


class PatchedAdaptiveNorm(PatchedLayer):
    def _result(self, parts: Parts, given: Given) -> Tensor:
        return as_layer(adaptive_norm, [given["x"], given["conditioning"]], parts)


class PatchedConditionedTransition(PatchedLayer):
    def _result(self, parts: Parts, given: Given) -> Tensor:
        x, mask = given["x"], given["mask"]
        update = as_layer(conditioned_feed_forward, [x, given["conditioning"]], parts)
        if mask is not None:
            update = update * mask[..., None]
        elif "mask" in self.host_names:  # the host multiplies by ones like x
            update = update.to(torch.promote_types(update.dtype, x.dtype))
        return update


class PatchedPairBiasAttention(PatchedLayer):
    def _result(self, parts: Parts, given: Given) -> Tensor:
        x, keys = given["x"], given["keys"]
        keys = None if keys is x and "norm" not in parts else keys  # one product then gives q, k and v
        tensors = [x, keys, given["conditioning"], given["z"], given["mask"]]
        return as_layer(biased_attention, tensors, parts, self._how(given))


class PatchedMSAAttention(PatchedLayer):
    def _result(self, parts: Parts, given: Given) -> Tensor:
        return as_layer(msa_attention, [given["m"], given["z"], given["mask"]], parts, self.attending)


class PatchedOuterProduct(PatchedLayer):
    count_eps: float | None

    def _is_foreign(self, given: Given) -> bool:
        """Some hosts then return fp32, but only on a GPU, where no trial sees it."""
        return under_autocast(given["m"]) and product_dtype(given["m"]) == torch.float16

    def _result(self, parts: Parts, given: Given) -> Tensor:
        return as_layer(outer_product_mean, [given["m"], given["mask"]], parts, self.count_eps)


class PatchedPairAveraging(PatchedLayer):
    masked_by: float

    def _result(self, parts: Parts, given: Given) -> Tensor:
        return as_layer(pair_weighted_average, [given["m"], given["z"], given["mask"]], parts, self.masked_by)


class PatchedDiffusionBlock(PatchedLayer):
    def _is_foreign(self, given: Given) -> bool:
        return given["to_keys"] is not None

    def _result(self, parts: Parts, given: Given) -> Any:
        conditioning, z = given["conditioning"], given["z"]
        tensors = [given["x"], conditioning, z, given["mask"]]
        x = as_layer(token_block, tensors, parts, self._how(given), bool(given["masks_transition"]))
        x = parts["post_norm"](x) if "post_norm" in parts else x
        return (x, conditioning, z) if self.host_layer.returns_inputs else x


class PatchedPairBlock(PatchedLayer):
    writes_input: bool
    """Whether `inplace_safe` puts the result into z."""
    plain_switches: Mapping[str, object]
    """With any other value for one of these, the host ignores the chunk size."""

    def _is_foreign(self, given: Given) -> bool:
        return self.training and given["inplace_safe"]  # each host then drops from other updates

    def _result(self, parts: Parts, given: Given) -> Any:
        z = self._new_pairs(parts, given)
        if self.writes_input and given["inplace_safe"] and not z.requires_grad:  # else backward needs z as it is
            z = given["z"].copy_(z)
        if "s" not in self.host_names:
            return z
        return (given["s"] if self.attending is None else self._new_single(parts, given["s"], z, given["mask"])), z

    def _new_pairs(self, parts: Parts, given: Given) -> Tensor:
        layer, mask = self.host_layer, given["pair_mask"]
        z: Tensor = at_least_fp32(given["z"]) if layer.in_fp32 else given["z"]
        *path, name = layer.rate.split(".")
        owner = at(self, ".".join(path)) if path else self
        rate, axes = getattr(owner, name) if owner.training else 0.0, tuple(layer.shared_axes)
        chunk_size = given["attention_chunk_size"] or given["chunk_size"]
        if any(given[switch] != plain for switch, plain in self.plain_switches.items()):
            chunk_size = None

        for role in ("outgoing", "incoming"):
            z = _multiplied(parts[role], z, mask, rate, axes)
        z = _attended(parts["starting"], z, mask, rate, axes, chunk_size)
        ending, across = parts["ending"], tuple([axis if axis == -1 else -5 - axis for axis in axes])
        z = _attended(ending, z, mask, rate, across, chunk_size, ending.starting, layer.transposes_bias)
        tensors = [z, mask if given["masks_transition"] else None]
        return as_layer(feed_forward, tensors, within(parts, "transition"), True)

    def _new_single(self, parts: Parts, s: Tensor, z: Tensor, mask: Tensor | None) -> Tensor:
        in_fp32 = self.host_layer.in_fp32
        with in_own_dtype(s) if in_fp32 else nullcontext():
            s = at_least_fp32(s) if in_fp32 else s
            s = as_layer(token_block, [s, None, z, mask], within(parts, "single"), self.attending)
            return parts["post_norm"](s) if "post_norm" in parts else s


def _fuses(rate: float, axes: tuple[int, ...]) -> bool:
    """`add_to` shares its dropout along one axis of tokens."""
    return rate == 0 or axes in ((-3,), (-2,))


def _multiplied(
    module: PatchedMultiplication, z: Tensor, mask: Tensor | None, rate: float, axes: tuple[int, ...]
) -> Tensor:
    if _fuses(rate, axes):
        return module.add_to(z, mask, dropout=rate, shared_axis=axes[0] if rate else -3, kernel=module.kernel)
    return dropout_add(module.update(z, mask), z, rate, shared_dims=axes)


def _attended(
    module: PatchedAttention,
    z: Tensor,
    mask: Tensor | None,
    rate: float,
    axes: tuple[int, ...],
    chunk_size: int | None,
    transposed: bool = False,
    transpose_bias: bool = False,
) -> Tensor:
    if _fuses(rate, axes):
        options: Any = {"transposed": transposed, "transpose_bias": transpose_bias}
        options |= {"chunk_size": chunk_size, "kernel": module.kernel}
        return module.add_to(z, mask, dropout=rate, shared_axis=axes[0] if rate else -3, **options)
    if transposed:
        update = module.update(z.transpose(-2, -3), None if mask is None else mask.mT, chunk_size, transpose_bias)
        return dropout_add(update.transpose(-2, -3), z, rate, shared_dims=axes)
    return dropout_add(module.update(z, mask, chunk_size, transpose_bias), z, rate, shared_dims=axes)

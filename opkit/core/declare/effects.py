"""What `constants=` and `mutates=` make of an op's tensors, in any family."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from opkit.core.declare.tensors import TensorSpec
from opkit.core.folder.source import Source

Specs = dict[str, TensorSpec]


def with_effects(
    source: Source,
    tensors: Mapping[str, TensorSpec],
    outputs: Mapping[str, TensorSpec],
    constants: Sequence[str],
    mutates: Sequence[str],
) -> tuple[Specs, Specs]:
    """The inputs and the outputs. The new value of a mutated input x is a further output, new_x."""
    for keyword, names, known in (("constants", constants, [*tensors, *outputs]), ("mutates", mutates, list(tensors))):
        if not isinstance(names, list | tuple) or len(set(names)) != len(names) or not set(names) <= set(known):
            raise source.mistake(f"{keyword} must be a list of some of {known}, not {names!r}")
    for name in mutates:
        spec = tensors[name]
        if spec.optional or spec.random or spec.is_number or f"new_{name}" in outputs:
            raise source.mistake(f"mutates names {name}, which must be a plain tensor, with no output named new_{name}")
    outputs = {**outputs, **{f"new_{name}": replace(tensors[name], broadcasts=False) for name in mutates}}
    constants = [*constants, *(outputs if mutates else ())]

    def marked(specs: Mapping[str, TensorSpec]) -> Specs:
        return {name: replace(spec, constant=True) if name in constants else spec for name, spec in specs.items()}

    return marked(tensors), marked(outputs)

"""Takes private names from torch one at a time, uses opkit, and prints what came of it. It needs a fresh process."""

import json
import os
import sys
import traceback
from functools import reduce

import torch
from torch.autograd import forward_ad

import opkit


class Absent:
    """Hides an inherited attribute."""

    def __get__(self, instance, owner):
        raise AttributeError


def remove(path):
    *parents, name = path.split(".")
    holder = reduce(getattr, parents, torch)
    if holder is torch.nn.Module and name in vars(holder()):
        construct = holder.__init__

        def renaming(module):
            construct(module)
            vars(module)[f"{name}_renamed"] = vars(module).pop(name)

        holder.__init__ = renaming
    elif path == "_ops.OpOverload._schema":
        del torch.ops.aten.neg.default._schema
    elif not isinstance(holder, type):
        delattr(holder, name)
    else:
        try:
            setattr(holder, name, Absent())
        except (TypeError, AttributeError):  # a class written in C, which gives way to a copy that lacks the name
            kept = {key: getattr(holder, key) for key in dir(holder) if key != name and not key.startswith("__")}
            setattr(reduce(getattr, parents[:-1], torch), parents[-1], type(parents[-1], (), kept))


def differentiate():
    x = torch.linspace(-2, 2, 5, dtype=torch.float64, requires_grad=True)
    expected = 1 - x.detach().tanh() ** 2
    (backward,) = torch.autograd.grad(opkit.tanh(x).sum(), x)
    with forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(opkit.tanh(forward_ad.make_dual(x.detach(), torch.ones_like(x)))).tangent
    return all(found is not None and torch.allclose(found, expected) for found in (backward, tangent))


def outcome():
    try:
        return "right" if differentiate() else "wrong"
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def main(paths):
    for path in paths:
        if (child := os.fork()) == 0:  # so that torch is imported once
            try:
                if path:
                    remove(path)
                # Twice, as a caller may catch the error and go on.
                print(json.dumps([path, outcome(), outcome()]), flush=True)
            except BaseException:
                traceback.print_exc(file=sys.stdout)
                sys.stdout.flush()
            finally:
                os._exit(0)
        os.waitpid(child, 0)


if __name__ == "__main__":
    main(sys.argv[1:])

"""Two ops, shipped as a package of their own."""

from .ops.snake.mod import snake
from .ops.unit_length.mod import unit_length

__all__ = ["snake", "unit_length"]

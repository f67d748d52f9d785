"""A cache for what is worked out per layout, which takes far longer than a launch."""

from typing import TypeVar

T = TypeVar("T")


class Recent(dict[object, T]):
    def __init__(self, most: int = 1024) -> None:
        self._most = most

    def keep(self, key: object, value: T) -> T:
        if len(self) >= self._most:  # shapes that never repeat must not fill the memory
            self.clear()
        self[key] = value
        return value

"""The heap of a channel's shared memory, and the caller's arrays in it."""

from __future__ import annotations

import bisect
import collections
import mmap
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ._layout import HEAP

_ALIGNMENT = 128


def aligned(size: int) -> int:
    return size + _ALIGNMENT - 1 & -_ALIGNMENT


def when_collected(owner: object, release: Callable[..., None], *arguments: int) -> None:
    """Not also at exit, when an exit handler or a daemon thread may still be using `owner`."""
    finalizer: Any = weakref.finalize(owner, release, *arguments)
    finalizer.atexit = False


class Region:
    """Mapped until this and every array in it are gone. `allocate` serves one thread at a time."""

    def __init__(self, descriptor: int) -> None:
        self.memory = mmap.mmap(descriptor, 0)
        self._address = np.frombuffer(self.memory, np.uint8).ctypes.data
        self._has_arrays = False
        # The ends of the free ranges, in order: begin, end, begin, end...
        self._bounds = [HEAP, len(self.memory)]
        self._freed: collections.deque[tuple[int, int]] = collections.deque()

    def allocate(self, size: int) -> int:
        """The offset of `size` aligned bytes, or 0. It is the lowest, which is likely in cache."""
        bounds = self._bounds
        while self._freed:
            begin, end = self._freed.popleft()
            low = high = bisect.bisect_right(bounds, begin)
            joined = [begin, end]
            if high < len(bounds) and bounds[high] == end:
                high, joined = high + 1, joined[:-1]
            if low and bounds[low - 1] == begin:
                low, joined = low - 1, joined[1:]
            bounds[low:high] = joined
        for i in range(0, len(bounds), 2):
            begin = bounds[i]
            if bounds[i + 1] - begin > size:
                bounds[i] = begin + size
                return begin
            if bounds[i + 1] - begin == size:
                del bounds[i : i + 2]
                return begin
        return 0

    def free(self, offset: int, size: int) -> None:
        """It takes no lock, as the garbage collector may call it at any moment."""
        self._freed.append((offset, offset + size))

    def new_bytes(self, size: int, allocate: Callable[[int], int]) -> NDArray[np.uint8] | None:
        """An array that is freed with its last view, if `allocate` finds room in this region."""
        offset = allocate(aligned(size)) if size else 0
        if not offset:
            return None
        self._has_arrays = True
        array = np.frombuffer(self.memory, np.uint8, size, offset)
        when_collected(array, self.free, offset, aligned(size))
        return array

    def offset_of(self, array: NDArray[Any] | None) -> int:
        """Where a contiguous array begins, or 0 if it is not in the region."""
        if not self._has_arrays or array is None or array.base is None:
            return 0
        offset: int = array.ctypes.data - self._address
        return offset if HEAP <= offset < len(self.memory) else 0


class MaskCopies:
    """Copies of the masks that were used last, in up to a quarter of a region.

    It serves one thread at a time.
    """

    # A smaller mask is copied in no more time than it takes to find it here.
    _MIN_BYTES = 16 << 10

    def __init__(self, region: Region) -> None:
        self._region = region
        self._capacity = len(region.memory) // 4
        # From a mask's id to the mask and its copy, least recently used first. Holding the mask
        # keeps another from getting its id.
        self._kept: dict[int, tuple[NDArray[np.uint8], NDArray[np.uint8]]] = {}

    def copy_of(self, mask: NDArray[np.uint8]) -> NDArray[np.uint8]:
        """The copy of a mask that never changes, or the mask itself if no copy is kept."""
        if kept := self._kept.pop(id(mask), None):
            self._kept[id(mask)] = kept
            return kept[1]
        if not self._MIN_BYTES <= mask.size <= self._capacity:
            return mask
        used = mask.size + sum(other.size for other, _ in self._kept.values())
        while used > self._capacity:
            used -= self._kept.pop(next(iter(self._kept)))[0].size
        if (copy := self._region.new_bytes(mask.size, self._region.allocate)) is None:
            return mask
        copy[:] = mask
        self._kept[id(mask)] = mask, copy
        return copy

    def clear(self) -> None:
        """Frees the copies that no call is using."""
        self._kept.clear()

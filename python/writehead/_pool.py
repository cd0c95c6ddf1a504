"""A C cache: its layers, its room, and the lock that keeps to its rules on threads."""

import os
import resource
import threading
import weakref
from array import array
from collections import deque
from collections.abc import Iterable, Sequence
from ctypes import addressof, byref, c_int32, c_void_p
from typing import Any

from writehead import _abi
from writehead._abi import check, library
from writehead._layers import Layer

MOST_DEFAULT_TOKENS = 2**24  # Even unused room costs a list entry for each page.
ADDRESS_BUDGET = 2**42
_pools: "weakref.WeakSet[Pool]" = weakref.WeakSet()


def _default_bytes() -> int:
    """Room is address space until it is used, so take enough to fill the machine's memory. The nth
    live pool takes at most 1/n of a budget, so that thousands still leave most addresses free."""
    limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    budget = ADDRESS_BUDGET if limit == resource.RLIM_INFINITY else min(limit // 8, ADDRESS_BUDGET)
    return min(
        os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), budget // (len(_pools) + 1)
    )


def _set_default_room(desc: Any) -> None:
    size, room = _abi.CacheSize(), _default_bytes()
    check(library.wh_cache_measure(byref(desc), 1, 1, byref(size)))
    desc.max_tokens, desc.max_window_tokens = (
        min(room // max(token_bytes, 1) + 1, MOST_DEFAULT_TOKENS)
        for token_bytes in (size.token_bytes - size.window_token_bytes, size.window_token_bytes)
    )


class _Torn:
    """Stands for the lock of a pool that os.fork copied in the middle of another thread's call."""

    def __enter__(self) -> None:
        raise RuntimeError("this process was forked while another thread was using the cache")

    def __exit__(self, *exception: object) -> None: ...


class Pool:
    """Every call on the cache or on one of its sequences is made under `lock`."""

    def __init__(
        self, layers: Sequence[Layer], max_tokens: int | None, max_rewind: int, device: int
    ) -> None:
        if device and max_tokens is None:
            raise ValueError("a cache on a GPU takes all its memory at once, so give max_tokens")
        self.layers, self.device = layers, device
        self.lock: threading.Lock | _Torn = threading.Lock()
        self.handle = c_void_p()
        self._abandoned: deque[int] = deque()
        shapes = (_abi.KvShape * len(layers))(*(_abi.KvShape(*layer[:-1]) for layer in layers))
        windows = (c_int32 * len(layers))(*(layer.window for layer in layers))
        desc = _abi.CacheDesc(
            layers=len(layers),
            shapes=addressof(shapes),
            windows=addressof(windows),
            max_tokens=max_tokens or 0,
            max_rewind=max_rewind,
            device=device,
        )
        if max_tokens is None:
            _set_default_room(desc)
        try:
            check(library.wh_cache_create(byref(desc), byref(self.handle)))
        except MemoryError as error:
            raise MemoryError(f"{error}; give a smaller max_tokens") from None
        # At exit, a daemon thread may still be in a call.
        self.finalizer = weakref.finalize(self, library.wh_cache_destroy, self.handle)
        self.finalizer.atexit = False
        _pools.add(self)

    def new_sequence(self, parent: int | None) -> int:
        """An empty one, or a fork."""
        made = c_void_p()
        if parent is None:
            check(library.wh_sequence_create(self.handle, byref(made)))
        else:
            check(library.wh_sequence_fork(c_void_p(parent), byref(made)))
        return made.value or 0

    def release(self, sequences: Iterable[int]) -> None:
        for sequence in sequences:
            library.wh_sequence_release(c_void_p(sequence))

    def abandon(self, sequences: "array[int]") -> None:
        """Releases sequences for the garbage collector, which may run in a thread that holds the
        lock, and so must not wait for it. What is left waits for the next `collect`."""
        while sequences:
            self._abandoned.append(sequences.pop())
        if not isinstance(self.lock, _Torn) and self.lock.acquire(blocking=False):
            try:
                self.collect()
            finally:
                self.lock.release()

    def collect(self) -> None:
        while self._abandoned:
            self.release([self._abandoned.pop()])


def _give_up_torn_pools() -> None:
    for pool in _pools:
        if not isinstance(pool.lock, _Torn) and pool.lock.locked():
            pool.lock = _Torn()
            pool.finalizer.detach()


os.register_at_fork(after_in_child=_give_up_torn_pools)

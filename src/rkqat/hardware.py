"""What the machine is fast at."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import torch

MOST_AT_ONCE = 8


def has_bfloat16_cores(device: torch.device) -> bool:
    """Whether it is a CPU that computes in bfloat16, where others only emulate it."""
    return _is_cpu_with(device, "avx512_bf16")


def has_int8_cores(device: torch.device) -> bool:
    """Whether it is a CPU with VNNI. Without, oneDNN's sums of byte products saturate."""
    return _is_cpu_with(device, "avx512_vnni") or _is_cpu_with(device, "avx_vnni")


def _is_cpu_with(device: torch.device, instructions: str) -> bool:
    return device.type == "cpu" and bool(torch.cpu.get_capabilities().get(instructions))


def side_by_side[T, R](work: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """`map`, with PyTorch's cores shared out among items, which beats sharing each small layer."""
    cores = torch.get_num_threads()
    workers = min(cores, MOST_AT_ONCE)
    pending: deque[Future[R]] = deque()
    try:
        with ThreadPoolExecutor(workers, "", _use_cores, (cores // workers,)) as pool:
            for item in items:
                pending.append(pool.submit(work, item))
                if len(pending) > workers:
                    yield pending.popleft().result()
            yield from (each.result() for each in pending)
    finally:
        torch.set_num_threads(cores)


def _use_cores(count: int) -> None:
    torch.get_num_threads()  # or a thread's first operation would set the count again
    torch.set_num_threads(count)

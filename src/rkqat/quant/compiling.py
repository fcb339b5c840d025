"""torch.compile for small functions whose shapes vary."""

import logging
from collections.abc import Callable
from functools import cache
from typing import Any

import torch

log = logging.getLogger(__name__)
OPTIONS: dict[str, Any] = {
    # Trying out each instruction set takes longer than all the compiling. `can_compile` checks.
    "cpp.vec_isa_ok": True,
    # Otherwise a kernel's threads would suit the first shape that it met.
    "cpp.dynamic_threads": True,
}
MOST_VARIANTS = 64


@cache
def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(  # type: ignore[call-overload]  # its overloads lack recompile_limit
        function, dynamic=True, fullgraph=True, options=OPTIONS, recompile_limit=MOST_VARIANTS
    )


@cache
def can_compile(device: torch.device) -> bool:
    """It takes a C++ compiler and Python's headers, and on a GPU also Triton."""
    try:
        compiled(torch.exp)(torch.zeros(64, device=device))
    except RuntimeError as error:
        reason = str(error).strip().splitlines()[0]
        log.info("Going on without fused kernels, which is slower: %s", reason)
        return False
    return True

"""What PyTorch adds where it is installed: cuBLAS as a second peer, and float64 products on the GPU."""

import statistics
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from bench.shapes import Shape
from bench.timing import Operands

HAS_CUDA: bool = torch.cuda.is_available()


def _factors(shape: Shape, operands: Operands) -> list[Any]:
    """Views of the operands as [m, k] and [k, n]."""
    tensors = [torch.from_dlpack(operand) for operand in (operands[0], operands[-1])]
    return [tensor.mT if letter == "T" else tensor for tensor, letter in zip(tensors, shape.layout, strict=True)]


def exact_product(shape: Shape, operands: Operands) -> np.ndarray:
    a, b = _factors(shape, operands)
    return np.asarray((a.double() @ b.double()).cpu())


def time_cublas(shape: Shape, sets: Sequence[Operands], calls: int) -> float | None:
    """Microseconds per call in a CUDA graph, with the result in the operands' type. None if matmul lacks the types."""
    if shape.a in ("i8", "f8") or not (shape.symmetric or shape.b == shape.a):
        return None
    settings = torch.backends.cuda.matmul
    settings.allow_tf32 = shape.precision != "highest"
    settings.allow_fp16_reduced_precision_reduction = False
    settings.allow_bf16_reduced_precision_reduction = False
    factors = [_factors(shape, operands) for operands in sets]

    with torch.cuda.stream(torch.cuda.Stream()):
        torch.matmul(*factors[0])  # cuBLAS sets itself up on first use, which a graph cannot record.
        torch.cuda.synchronize()
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(capture_error_mode="relaxed")  # XLA's threads may call CUDA meanwhile.
        for call in range(calls):
            torch.matmul(*factors[call % len(factors)])
        graph.capture_end()
        return statistics.median(_time_graph(graph) for _ in range(5)) / calls


def _time_graph(graph: Any, replays: int = 10) -> float:
    before, after = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    graph.replay()
    before.record()
    for _ in range(replays):
        graph.replay()
    after.record()
    after.synchronize()
    return 1e3 * float(before.elapsed_time(after)) / replays

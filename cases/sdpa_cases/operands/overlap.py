"""Finds the elements that share an address in an overlapping layout, and so must have equal values."""

import numpy as np
from numpy.typing import NDArray

from sdpa_cases.operands.layouts import place
from sdpa_cases.problem import Problem


def first_at_address(problem: Problem, tensor: str) -> NDArray[np.intp]:
    """Returns, for each element of the distinct shape, the flat index of the first element at the same address."""
    strides = place(problem, tensor, problem.overlap(tensor)).strides
    indices = np.indices(problem.distinct_shape(tensor), sparse=True)
    addresses = np.asarray(sum(index * stride for index, stride in zip(indices, strides, strict=True)))
    _, first, inverse = np.unique(addresses.ravel(), return_index=True, return_inverse=True)
    return np.asarray(first[inverse].reshape(addresses.shape))

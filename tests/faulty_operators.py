"""Plants faults in torch's own operators, below anything that a program or a compiler sees."""

import contextlib
import warnings

import pytest
import torch

FUSED = "_scaled_dot_product_flash_attention_for_cpu"


@contextlib.contextmanager
def corrupted(name, corrupt, key="CPU"):
    """While the block lasts, the CPU kernel of an operator gives `corrupt(results, *arguments)`."""
    if not hasattr(torch.library, "get_kernel"):
        pytest.skip("planting a fault below a kernel needs torch 2.9")
    kernel = torch.library.get_kernel(f"aten::{name}", key)

    def faulty(keys, *args, **kwargs):
        return corrupt(kernel.call_boxed(keys, *args, **kwargs), *args)

    with torch.library._scoped_library("aten", "IMPL") as library, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        library.impl(name, faulty, key, with_keyset=True)
        yield


def last_row_zeroed(results, *_):
    (results[0] if isinstance(results, tuple) else results)[..., -1, :] = 0
    return results

"""Each CUDA operator runs its CPU version on the same memory, under the rules that hold on a GPU."""

import os

import torch

from stand_in import graphs, traffic
from stand_in.device import CPU, below_dispatch_modes, check_launch, copied_to, next_seed, on_host

LACKS_FLOAT64 = bool(os.environ.get("FAKE_NO_FP64"))

# These launch no kernel, so torch's own CUDA code can serve.
_HOST_ONLY = (
    *("empty", "resize", "_resize_output", "set_", "is_set_to", "record_stream", "is_pinned", "_pin_memory"),
    *("_efficientzero", "_nested", "_fused_sdp_choice"),
)
# The host waits for these, since it needs their value or the size of their result.
_SYNCHRONIZING = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "_unique2", "unique_dim"}
_INDEXING = {"index", "index_put_", "_index_put_impl_"}


def kernels():
    has_kernel, found = torch._C._dispatch_has_kernel_for_dispatch_key, {}
    for qualified in torch._C._dispatch_get_all_op_names():
        if qualified.startswith("aten::") and (has_kernel(qualified, "CUDA") or qualified == "aten::copy_"):
            name, _, overload = qualified.removeprefix("aten::").partition(".")
            op = getattr(getattr(torch.ops.aten, name), overload or "default")
            # The outer attention operators are host code, which calls the inner ones through the dispatcher.
            if not (op.is_view or name.startswith((*_HOST_ONLY, "_scaled_dot_product"))):
                has_cpu_version = has_kernel(qualified, "CPU") or has_kernel(qualified, "CompositeExplicitAutograd")
                found[op] = OnCpu(op) if has_cpu_version else _missing(op)
    return found


def _missing(op):
    def kernel(*args, **kwargs):
        raise RuntimeError(f"the stand-in GPU cannot run {op}")  # Its launch would silently do nothing.

    return kernel


def _tensors_in(values):
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += _tensors_in(value)
    return found


class OnCpu:
    def __init__(self, op):
        arguments = op._schema.arguments
        self._op, self._name = op, op.overloadpacket.__name__
        self._is_random = torch.Tag.nondeterministic_seeded in op.tags
        self._returns = bool(op._schema.returns)
        self._written = [(at, each.name) for at, each in enumerate(arguments) if each.is_write]
        self._tensor_positions = [at for at, each in enumerate(arguments) if str(each.type) == "Tensor"]

    def __call__(self, *args, **kwargs):
        check_launch()
        tensors = _tensors_in([*args, *kwargs.values()])
        device = next((each.device for each in tensors if each.is_cuda), None) or kwargs["device"]
        self._check_operands(tensors, device)
        traffic.note_operator(self._name, tensors)
        if self._synchronizes(args, tensors):
            torch.cuda.synchronize()
        with below_dispatch_modes():
            return self._in_place(args, kwargs) if self._written else self._into_new(device, args, kwargs)

    def _check_operands(self, tensors, device):
        _check_dtypes(tensors)
        for each in tensors if self._name != "copy_" else ():
            is_index = self._name in _INDEXING and not each.is_floating_point()
            if each.device != device and not (each.is_cpu and (each.dim() == 0 or is_index)):
                found = f"{device} and {each.device} in {self._op}"
                raise RuntimeError(f"Expected all tensors to be on the same device, but found {found}")

    def _synchronizes(self, args, tensors):
        if self._name == "copy_":  # A copy to pageable host memory waits, even if it is asked not to.
            non_blocking = len(args) > 2 and args[2]
            return tensors[0].is_cpu or (tensors[-1].is_cpu and not non_blocking)
        if self._name == "index":
            return any(each.dtype == torch.bool for each in tensors[1:])
        return self._name in _SYNCHRONIZING or self._op is torch.ops.aten.repeat_interleave.Tensor

    def _on_cpu(self, args, kwargs):
        args = on_host(args)
        kwargs = {name: CPU if name == "device" else on_host(value) for name, value in kwargs.items()}
        for _, name in self._written:
            if isinstance(out := kwargs.get(name), torch.Tensor) and not out.numel():
                kwargs[name] = torch.empty(0, dtype=out.dtype)  # Borrowed memory cannot be resized.
        # A number that was wrapped as a tensor arrives as a number again, and needs another overload.
        unwrapped = any(isinstance(args[at], int | float) for at in self._tensor_positions if at < len(args))
        op = self._op.overloadpacket if unwrapped else self._op
        if not self._is_random:
            return op(*args, **kwargs)
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(next_seed())
            return op(*args, **kwargs)

    def _in_place(self, args, kwargs):
        written = [args[at] if at < len(args) else kwargs[name] for at, name in self._written]
        if all(each.numel() for each in _tensors_in(written)):
            graphs.launch(lambda: self._on_cpu(args, kwargs))
        else:
            self._fill(written, args, kwargs)
        return None if not self._returns else written[0] if len(written) == 1 else tuple(written)

    def _into_new(self, device, args, kwargs):
        result = copied_to(device, self._on_cpu(args, kwargs))
        _check_dtypes(_tensors_in([result]))
        if graphs.is_capturing():
            for each in _tensors_in([result]):
                on_host(each).zero_()  # It was computed only to learn its shape.
            graphs.launch(lambda: self._fill([result], args, kwargs))
        return result

    def _fill(self, outputs, args, kwargs):
        for output, computed in zip(_tensors_in(outputs), _tensors_in([self._on_cpu(args, kwargs)]), strict=False):
            on_host(output if output.shape == computed.shape else output.resize_(computed.shape)).copy_(computed)


def _check_dtypes(tensors):
    if LACKS_FLOAT64 and any(each.is_cuda and each.dtype == torch.float64 for each in tensors):
        raise TypeError("Cannot convert a MPS Tensor to float64 dtype as the MPS framework doesn't support float64.")

"""A strict second device that computes on the host. It is torch's spare backend, with kernels written in Python.

Like a GPU, it refuses to mix its tensors with the host's. It also notes what a GPU would do in silence, or die of:
each wait, each index out of range, and each copy whose source is freed or changed before the next wait.
"""

import re
import traceback
from dataclasses import dataclass, field

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils import _pytree as tree
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

NAME = "standin"
aten = torch.ops.aten
HOST_KERNELS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
READS_BACK = re.compile("_local_scalar_dense|nonzero|equal|masked_select|unique")
TAKES_HOST_INDICES = re.compile(r"aten\.(index\.Tensor|_?index_put)")
OUT_OF_RANGE = re.compile("out of (bounds|range in)|between 0 and 1")
STOCK = "to_device", "_run_epoch", "training_step", "compute_loss"  # fastai's move of a batch, and the Trainer's steps


def our_call():
    """Where this package is in the current call, unless it has handed over to what a stock fit does too."""
    for frame in reversed(traceback.extract_stack()):
        if "/fastai_dynsample/" in frame.filename:
            return f"{frame.name}, line {frame.lineno}"
        if frame.name in STOCK:
            break
    return None


@dataclass
class Log:
    waits: list = field(default_factory=list)  # Only those that this package, or code that it calls, has caused
    fatal: list = field(default_factory=list)
    unread: list = field(default_factory=list)  # Copies that did not wait: a weak reference, a view and the values

    def wait(self, why):
        self.read_sources()
        if place := our_call():
            self.waits.append(f"{why} in {place}")

    def read_sources(self):
        for storage, view, values in self.unread:
            if storage.expired() or not torch.equal(view(), values):
                self.fatal.append("The source of an asynchronous copy was freed or changed before it was read.")
        self.unread.clear()


log = Log()


def on_host(tensor):
    """A host tensor over the same memory."""
    if tensor.is_cpu:
        return tensor
    twin, memory = torch.empty(0, dtype=tensor.dtype), getattr(tensor.untyped_storage(), "memory", None)
    return twin if memory is None else twin.set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())


def on_device(source, into=None):
    """The reverse."""
    memory = source.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), torch.device(NAME, 0), memory.nbytes())
    storage.memory = memory
    into = torch._C._acc.create_empty_tensor((0,), source.dtype) if into is None else into
    layout = source.storage_offset(), source.shape, source.stride()
    aten.set_.source_Storage_storage_offset.redispatch(HOST_KERNELS, into, storage, *layout)
    return into


def check_devices(name, args, tensors):
    if TAKES_HOST_INDICES.match(name):
        if any(index.is_cpu or index.dtype == torch.bool for index in args[1] if index is not None):
            log.wait(name)
    elif {tensor.is_cpu for tensor in tensors if not tensor.is_cpu or (tensor.ndim and tensor.numel())} == {
        True,
        False,
    }:
        raise RuntimeError(f"Expected all tensors to be on the same device, but {name} got {NAME} and cpu.")
    if READS_BACK.search(name):
        log.wait(name)


def kernel(op, *args, **kwargs):
    with torch._C.DisableTorchFunction():
        tensors = [leaf for leaf in tree.tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        check_devices(str(op), args, tensors)
        twins = {id(tensor): on_host(tensor) for tensor in tensors}
        given, named = tree.tree_map_only(torch.Tensor, lambda tensor: twins[id(tensor)], (args, kwargs))
        try:
            results = op(*given, **named | ({"device": "cpu"} if "device" in named else {}))
        except (IndexError, RuntimeError) as error:
            if OUT_OF_RANGE.search(str(error)):
                log.fatal.append(f"{op}: {error}")
            raise
        written = {id(twins[id(tensor)]): tensor for tensor in tensors}

        def result(twin):
            tensor = written.get(id(twin))
            return tensor if tensor is not None and tensor.shape == twin.shape else on_device(twin, tensor)

        return tree.tree_map_only(torch.Tensor, result, results)


def copy(source, target, non_blocking=False):
    with torch._C.DisableTorchFunction():
        if source.is_cpu and non_blocking:
            storage, layout = (
                StorageWeakRef(source.untyped_storage()),
                (source.storage_offset(), source.shape, source.stride()),
            )
            blank = source.new_empty(0)

            def view():
                return blank.clone().set_(torch.UntypedStorage._new_with_weak_ptr(storage.cdata), *layout)

            log.unread.append((storage, view, source.clone()))
        elif source.is_cpu != target.is_cpu:
            log.wait("a copy to the device" if source.is_cpu else "a copy to the host")
        on_host(target).copy_(on_host(source))
        return target


def install():
    """Call it before the process's first backward pass, when autograd counts the devices. Keep what it returns."""
    _setup_privateuseone_for_python_backend(NAME)
    torch.autograd.set_multithreading_enabled(False)
    fallback, kernels = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    fallback.fallback(kernel, "PrivateUse1")
    kernels.impl("_copy_from", copy, "PrivateUse1")
    for name in "as_strided", "view", "_reshape_alias", "unfold":  # Views only change the layout
        op = getattr(aten, name).default
        kernels.impl(op, lambda *args, op=op, **kwargs: op.redispatch(HOST_KERNELS, *args, **kwargs), "PrivateUse1")
    # torch would split these into calls that it makes only for a backend in C++.
    whole = aten.convolution, aten.convolution_backward, aten.cat, aten.nll_loss_forward
    for op in (aten.index.Tensor, *(packet.default for packet in whole)):
        kernels.impl(op, lambda *args, op=op, **kwargs: kernel(op, *args, **kwargs), "PrivateUse1")
    return fallback, kernels

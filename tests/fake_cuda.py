"""A fake CUDA device for a CPU-only torch. As a pytest plugin: pytest -p tests.fake_cuda

Tensors stay real CPU tensors; a tag on their storage says which device they are "on".
Checked: mixed devices, .numpy() on the device, CPU-only ops, use of the host in a CUDA graph.
A CUDA graph is recorded, and replayed op by op.
Not modelled: asynchrony, real kernels and their dtypes, memory, NCCL, speed.
It patches torch for the whole process, so it needs a pytest run of its own.
FAKE_GPUS=n sets the count. If torch allows TF32, the inputs of matrix products are rounded.
"""

import contextlib
import os
import threading
from importlib.util import find_spec

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map

HOST = -1
ANY = -2  # allocated inside a C++ op, from its inputs' options
BASE = torch._C.TensorBase
aten = torch.ops.aten
_FACTORIES = {
    getattr(torch, name)
    for name in "empty zeros ones full eye arange linspace rand randn randint randperm tensor "
    "as_tensor".split()
}
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_SYNCHRONIZING = {aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.equal}


class _State(threading.local):
    device = 0
    stream = None
    graph = None  # the one that is being captured


state = _State()


def _get_storage(tensor):
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        if tensor.layout != torch.strided:
            tensor = tensor.detach()._values() if tensor.is_sparse else tensor.detach().values()
        return tensor.untyped_storage()


def get_device_index(tensor):
    return getattr(_get_storage(tensor), "fake", HOST)


def set_device_index(tensor, device_index):
    _get_storage(tensor).fake = device_index
    return tensor


def _parse_device(device):
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    return HOST if device.type == "cpu" else state.device if device.index is None else device.index


def _collect_tensors(tree):
    return [tensor for tensor in tree_leaves(tree) if isinstance(tensor, torch.Tensor)]


class _Move(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor, device_index):
        if state.graph:
            raise RuntimeError("fake GPU: a copy between devices during a capture")
        ctx.source_index = get_device_index(tensor)
        return set_device_index(tensor.clone(), device_index)

    @staticmethod
    def backward(ctx, grad):
        return set_device_index(grad.clone(), ctx.source_index), None


def _to(tensor, *args, **kwargs):
    if args and isinstance(args[0], torch.Tensor):
        args = (args[0].device, args[0].dtype)
    device, dtype, _, _ = torch._C._nn._parse_to(*args, **kwargs)
    tensor = BASE.to(tensor, dtype) if dtype else tensor
    return (
        tensor
        if device is None or _parse_device(device) == get_device_index(tensor)
        else _Move.apply(tensor, _parse_device(device))
    )


def _to_numpy(tensor, *, force=False):
    if get_device_index(tensor) >= 0 and not force:
        raise TypeError("can't convert cuda tensor to numpy. Use Tensor.cpu() first")
    return BASE.numpy(tensor, force=force)


def _pin(tensor):
    if get_device_index(tensor) >= 0 or tensor.layout != torch.strided:
        raise RuntimeError("only dense CPU tensors can be pinned")
    return tensor.clone()


class _Functions(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        kwargs.pop("pin_memory", None)
        device = kwargs.get("device")
        if device is None and func not in _FACTORIES:
            return func(*args, **kwargs)
        if device is not None:
            kwargs["device"] = "cpu"
        result = func(*args, **kwargs)
        if not isinstance(result, torch.Tensor) or (device is None and _collect_tensors(args)):
            return result
        device_index = HOST if device is None else _parse_device(device)
        return set_device_index(result.clone() if func is torch.as_tensor else result, device_index)


def _round_to_tf32(tensor):
    if not isinstance(tensor, torch.Tensor) or tensor.dtype != torch.float32:
        return tensor
    return ((tensor.contiguous().view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)


class _Ops(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        packet = func.overloadpacket
        if packet is aten._to_copy or "device" in kwargs:
            kwargs = {**kwargs, "device": torch.device("cpu")}
        input_tensors = _collect_tensors((args, kwargs))
        placements = [(tensor, get_device_index(tensor)) for tensor in input_tensors]
        if packet in (aten.copy_, aten.index_fill_):  # on the CPU, `x[indices] = 0` is the latter
            placements = placements[:1]
        elif packet in _INDEXING:  # indices may stay on the host
            indices = {id(tensor) for tensor in _collect_tensors(args[1])}
            placements = [
                (tensor, index)
                for tensor, index in placements
                if not (index == HOST and id(tensor) in indices)
            ]
        device_indices = {index for _, index in placements} - {ANY}
        if len(device_indices) > 1:  # a host scalar may join pointwise ops, unless it is written to
            written = args[0] if func._schema.is_mutable else None
            allows_host_scalar = (
                torch.Tag.pointwise in func.tags or packet in _INDEXING or packet is aten.fill_
            )
            device_indices = {
                index
                for tensor, index in placements
                if index != HOST or tensor.dim() or tensor is written or not allows_host_scalar
            }
            if len(device_indices := device_indices - {ANY}) > 1:
                raise RuntimeError(
                    f"Expected all tensors to be on the same device: {func} {device_indices}"
                )
        device_index = device_indices.pop() if device_indices else ANY
        if device_index >= 0:
            if func.namespace == "mkldnn" or kwargs.get("generator") is not None:
                raise RuntimeError(f"fake GPU: {func} is for the CPU, or has a CPU generator")
            if state.graph and packet in _SYNCHRONIZING:
                raise RuntimeError(f"fake GPU: {func} waits for the device during a capture")
            is_product = packet in (aten.mm, aten.bmm, aten.addmm)
            if is_product and torch.backends.cuda.matmul.fp32_precision == "tf32":
                args = tree_map(_round_to_tf32, args)
        result = func(*args, **kwargs)
        input_storages = {_get_storage(tensor)._cdata for tensor in input_tensors}
        for tensor in _collect_tensors(result):
            if _get_storage(tensor)._cdata not in input_storages or (
                device_index != ANY and get_device_index(tensor) == ANY
            ):
                set_device_index(tensor, device_index)
        if state.graph and device_index != HOST:
            state.graph.calls.append((func, args, kwargs, result))
        return result


class Stream:
    def __init__(self, device=None, priority=0):
        self.index = state.device if device is None else _parse_device(device)

    def wait_stream(self, other):
        pass

    def synchronize(self):
        pass

    def record_event(self):
        return self


class CUDAGraph:
    def __init__(self):
        self.calls = []

    def replay(self):
        with _disable_current_modes(), torch.inference_mode():
            for func, args, kwargs, result in self.calls:
                outputs = _collect_tensors(func(*args, **kwargs))
                for captured, output in zip(_collect_tensors(result), outputs, strict=True):
                    if captured.data_ptr() != output.data_ptr():
                        captured.copy_(output)


@contextlib.contextmanager
def _capture_graph(graph, **options):
    state.graph = graph
    try:
        with torch.random.fork_rng([]):  # a real capture runs nothing
            yield
    finally:
        state.graph = None


@contextlib.contextmanager
def _use_device(device, stream):
    previous = state.device, state.stream
    state.device = device
    state.stream = stream
    try:
        yield
    finally:
        state.device, state.stream = previous


@contextlib.contextmanager
def activate():
    """Enter this in each thread that uses the device."""
    with _Functions(), _Ops():
        yield


def _serialize_triton_interpreter():
    """The interpreter keeps its program index in a global, so it runs one launch at a time."""
    from triton.runtime.interpreter import GridExecutor

    launch = GridExecutor.__call__
    lock = threading.Lock()

    def launch_with_lock(*args, **kwargs):
        with lock:
            return launch(*args, **kwargs)

    GridExecutor.__call__ = launch_with_lock


def install():
    """Patches torch for the rest of the process."""
    import torch._dynamo  # dispatch modes import it, and it must see the unpatched torch

    from runtime.engines import devices

    devices._has_cuda_driver = lambda: True
    if find_spec("triton"):
        _serialize_triton_interpreter()
    patches = {
        "device": property(
            lambda tensor: (
                torch.device("cuda", index)
                if (index := get_device_index(tensor)) >= 0
                else torch.device("cpu")
            )
        ),
        "is_cuda": property(lambda tensor: get_device_index(tensor) >= 0),
        "is_cpu": property(lambda tensor: get_device_index(tensor) < 0),
        "to": _to,
        "cpu": lambda tensor: _to(tensor, "cpu"),
        "cuda": lambda tensor, device="cuda": _to(tensor, f"cuda:{_parse_device(device)}"),
        "numpy": _to_numpy,
        "tolist": lambda tensor: BASE.tolist(_to(tensor, "cpu")),
        "pin_memory": _pin,
        "record_stream": lambda tensor, stream: None,
    }
    for name, value in patches.items():
        setattr(torch.Tensor, name, value)
    do_nothing = lambda *args, **kwargs: None  # noqa: E731
    patches = {
        "is_available": lambda: True,
        "device_count": lambda: int(os.environ.get("FAKE_GPUS", "1")),
        "current_device": lambda: state.device,
        "set_device": lambda device: setattr(state, "device", _parse_device(device)),
        "mem_get_info": lambda device=None: (int(os.environ.get("FAKE_FREE", 2**34)), 2**34),
        "get_device_name": lambda device=None: "fake GPU",
        "device": lambda device: _use_device(_parse_device(device), state.stream),
        "stream": lambda stream: _use_device(stream.index, stream),
        "current_stream": Stream,
        "Stream": Stream,
        "CUDAGraph": CUDAGraph,
        "graph": _capture_graph,
        **dict.fromkeys(
            ["synchronize", "empty_cache", "get_rng_state", "set_rng_state"], do_nothing
        ),
    }
    for name, value in patches.items():
        setattr(torch.cuda, name, value)
    torch.accelerator.current_stream = Stream


def pytest_configure(config):
    install()
    config.fake_cuda = activate()
    config.fake_cuda.__enter__()


def pytest_unconfigure(config):
    config.fake_cuda.__exit__(None, None, None)

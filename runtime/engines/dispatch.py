"""Create the engine for a device, a precision and a backend."""

from functools import partial
from importlib.util import find_spec
from typing import Any

from ..errors import DeviceError
from . import devices
from .auto_device import AutoDeviceEngine
from .cpu import CpuEngine
from .network import FoldedNetwork, InputTransform

_GPU_PRECISIONS = ("fp16", "bf16")


def create_engine(
    input_transform: InputTransform,
    network: FoldedNetwork,
    *,
    device: str,
    precision: str,
    backend: str,
) -> tuple[str, Any]:
    """Return the resolved device, which stays "auto" if it depends on the batch, and its engine.

    `device`, `precision` and `backend` are the arguments of `Predictor`. Every engine has the
    method `CpuEngine.run`.

    Raises:
        DeviceError: The device, precision or backend is unknown or not available.
    """
    devices.check_device_name(device)
    if backend not in ("auto", "numpy", "numba"):
        raise DeviceError(
            f"unknown backend {backend!r}: expected auto, numpy or numba",
            parameter="backend",
            value=backend,
        )
    create_cpu_engine = partial(_create_cpu_engine, input_transform, network, precision, backend)
    create_gpu_engine = partial(_create_gpu_engine, input_transform, network, precision, backend)
    if device == "auto" and precision == "fp32" and devices.may_have_gpu():
        return device, AutoDeviceEngine(create_cpu_engine(), create_gpu_engine, network)
    device = "cpu" if (device, precision) == ("auto", "int8") else devices.resolve_device(device)
    if precision not in ("fp32", *(["int8"] if device == "cpu" else _GPU_PRECISIONS)):
        raise DeviceError(
            f"unsupported precision {precision!r} on {device}: expected fp32, int8 on a CPU, or "
            "fp16 or bf16 on a GPU",
            parameter="precision",
            value=precision,
        )
    return device, create_cpu_engine() if device == "cpu" else create_gpu_engine(device)


def _create_cpu_engine(
    input_transform: InputTransform, network: FoldedNetwork, precision: str, backend: str
) -> CpuEngine:
    """Return the Numba engine if it is required, or allowed and importable; else NumPy's."""
    if backend == "numpy" and precision == "int8":
        raise DeviceError(
            "precision='int8' needs backend='numba', got backend='numpy'",
            parameter="backend",
            value=backend,
        )
    needs_numba = backend == "numba" or precision == "int8"
    if needs_numba or (backend == "auto" and find_spec("numba")):
        try:
            from .compiled.engine import CompiledEngine
        except ImportError as error:  # for example, if Numba does not support this NumPy
            if needs_numba:
                raise DeviceError(f"the compiled backend needs Numba: {error}") from error
        else:
            return CompiledEngine(input_transform, network, int8=precision == "int8")
    return CpuEngine(input_transform, network)


def _create_gpu_engine(
    input_transform: InputTransform,
    network: FoldedNetwork,
    precision: str,
    backend: str,
    device: str,
) -> Any:
    from .gpu.engine import GpuEngine

    return GpuEngine(input_transform, network, device, precision, use_kernel=backend != "numpy")

"""Run as a module: trains through the real `cupy.RawKernel`, a mock driver and the emulator.

NVRTC compiles the kernel and CuPy packs its argument, which the emulator then runs on. This reaches
into CuPy's internals, so it needs the pinned version and a process of its own.
"""

import ctypes
import json
from types import SimpleNamespace
from unittest import mock

import torch

from layerwise._backends import abi, selection
from layerwise._backends.cuda import CudaBackend
from layerwise._backends.gpu import Gpu, problem
from tests.support.cases import CASES, make_params, train
from tests.support.oracle import Oracle

from . import HERE, SMALL, EmulatedGpu, build

DEVICE_INDEX = 1
LaunchHook = ctypes.CFUNCTYPE(
    ctypes.c_int,
    ctypes.c_char_p,
    ctypes.c_uint,
    ctypes.c_uint,
    ctypes.c_void_p,
    ctypes.POINTER(ctypes.c_void_p),
)


def install_mock_driver():
    """Must run before CuPy is imported, which is when its modules link to each other."""
    source = (HERE / "mock_driver.cpp").read_text()
    driver = ctypes.CDLL(build(source, "-Wl,-soname,libcuda.so.1"))
    from cupy_backends.cuda.api import runtime

    def set_device(index, _):
        ctypes.c_int.in_dll(driver, "current_device").value = index

    driver.replacements = {
        "getDevice": driver.mock_getDevice,
        "getDeviceCount": driver.mock_getDeviceCount,
        "deviceGetAttribute": driver.mock_deviceGetAttribute,
        "setDevice": ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_int, ctypes.c_int)(set_device),
        "_ensure_context": ctypes.PYFUNCTYPE(ctypes.py_object)(lambda: None),
    }
    set_pointer = ctypes.pythonapi.PyCapsule_SetPointer
    set_pointer.argtypes = [ctypes.py_object, ctypes.c_void_p]
    for name, function in driver.replacements.items():
        set_pointer(runtime.__pyx_capi__[name], ctypes.cast(function, ctypes.c_void_p))
    return driver


class MockedGpu(Gpu):
    """The real class, except that its memory is the CPU's."""

    def __init__(self, driver):
        super().__init__(DEVICE_INDEX)
        self.emulated = EmulatedGpu(argument_bytes=self.argument_bytes)
        self.upload, self.is_capturing = self.emulated.upload, self.emulated.is_capturing
        self.driver, self.seen = driver, []

    def compile(self, source, name, defines):
        through_cupy = super().compile(source, name, defines)
        emulated = self.emulated.compile(source, name, defines)
        record = abi.cuda_launch if name == "layerwise_step" else abi.cuda_upload
        size = record(defines["PAYLOAD_WORDS"]).itemsize

        @LaunchHook
        def on_launch(launched, blocks, threads, stream, arguments):
            device = ctypes.c_int.in_dll(self.driver, "current_device").value
            self.seen.append((launched.decode(), device, stream))
            emulated(blocks, threads, memoryview(ctypes.string_at(arguments[0], size)))
            return 0

        def launch(*arguments):
            hook = ctypes.c_void_p.in_dll(self.driver, "launch_hook")
            hook.value = ctypes.cast(on_launch, ctypes.c_void_p).value
            through_cupy(*arguments)

        return launch


def main():
    driver = install_mock_driver()
    stream = SimpleNamespace(cuda_stream=0)
    torch.cuda.current_stream = lambda index: stream
    torch.cuda.get_device_properties = lambda index: SimpleNamespace(multi_processor_count=2)
    with mock.patch("cupy.cuda.runtime.driverGetVersion", return_value=12000):
        gpu = MockedGpu(driver)
    torch.cuda.get_device_capability = lambda device: (9, 0)
    assert torch.version.cuda is None or problem(torch.device("cuda", DEVICE_INDEX)) is None
    backend = CudaBackend(gpu, SMALL)
    selection.fused_backend = lambda device: backend

    launches = {}
    for name, shapes in [("larc-adamw", [(2500,), (7, 5)]), ("lamb", [(3,)] * 600)]:
        optimizer = CASES[name].make(make_params(shapes), max_grad_norm=1.0, backend="fused")
        follower = Oracle(CASES[name].rule, optimizer, max_grad_norm=1.0)
        train(optimizer, follower, steps=1)
        gpu.seen.clear()
        for stream.cuda_stream in (0xA000, 0xB000):
            train(optimizer, follower, steps=1)
        follower.check()
        launches[name] = list(gpu.seen)
    print(json.dumps(launches))


if __name__ == "__main__":
    main()

"""Makes a process believe in a card: "cuda" tensors lie on the CPU, and the emulator steps them.

It finds mistakes in code that only a card would run. It cannot find a tensor on the wrong device,
a missing or needless synchronisation, or anything about time.
"""

import contextlib
import time
from types import SimpleNamespace

import torch
from torch.overrides import TorchFunctionMode

from layerwise._backends import selection
from layerwise._backends.cuda import CudaBackend
from tests.support.emulator import SMALL, EmulatedGpu


class _Gpu(EmulatedGpu):
    def compile(self, source, name, defines):
        # This one only guides a card's register allocation, so one build serves all its values.
        return super().compile(source, name, defines | {"BLOCKS_PER_SM": SMALL.blocks_per_sm})


class _IdleGpu(EmulatedGpu):
    def compile(self, source, name, defines):
        return lambda *_: None


def _on_the_cpu(value):
    is_card = isinstance(value, str | torch.device) and str(value).partition(":")[0] == "cuda"
    return "cpu" if is_card else value


class _CardIsTheCpu(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function in (torch.Tensor.cuda, torch.Tensor.pin_memory):
            return args[0]
        kwargs = dict(kwargs or {})
        if "device" in kwargs:
            kwargs["device"] = _on_the_cpu(kwargs["device"])
        if function is torch.Tensor.to:
            args = tuple(map(_on_the_cpu, args))
        return function(*args, **kwargs)


class _Event:
    def __init__(self, enable_timing=False):
        self._is_timed = enable_timing

    def record(self):
        self._seconds = time.perf_counter()

    def synchronize(self):
        assert self._seconds

    def query(self):
        return False

    def elapsed_time(self, later):
        assert self._is_timed
        return 1e3 * (later._seconds - self._seconds)


class _Graph:
    def __init__(self):
        self.launches = []

    def replay(self):
        for launch in self.launches:
            launch()


def _cuda_functions(gpu):
    @contextlib.contextmanager
    def capture(graph):
        gpu.graph = graph.launches
        try:
            yield
        finally:
            gpu.graph = None

    return {
        "is_available": lambda: True,
        "device_count": lambda: 1,
        "current_device": lambda: 0,
        "set_device": lambda device: None,
        "get_device_name": lambda device=None: "the emulator, in a rehearsal",
        "get_device_capability": lambda device=None: (9, 0),
        "is_bf16_supported": lambda including_emulation=True: True,
        "synchronize": lambda device=None: None,
        "set_sync_debug_mode": lambda mode: None,
        "_sleep": lambda cycles: None,
        "reset_peak_memory_stats": lambda: None,
        "memory_allocated": lambda: 0,
        "max_memory_allocated": lambda: 0,
        "Event": _Event,
        "Stream": SimpleNamespace,
        "stream": contextlib.nullcontext,
        "CUDAGraph": _Graph,
        "graph": capture,
        "is_current_stream_capturing": gpu.is_capturing,
    }


def _profiler(gpu):
    @contextlib.contextmanager
    def profile(*, activities, acc_events):
        first = len(gpu.launches)
        on_the_card = {"device_type": torch.autograd.DeviceType.CUDA}
        yield SimpleNamespace(
            events=lambda: [SimpleNamespace(name=n, **on_the_card) for n in gpu.launches[first:]]
        )

    real = torch.profiler.profile
    card = [torch.profiler.ProfilerActivity.CUDA]
    return lambda **options: (profile if options["activities"] == card else real)(**options)


def install(kernel):
    import torch._dynamo  # every optimizer imports it, and it must meet the real torch.cuda

    gpu = _IdleGpu() if kernel == "idle" else _Gpu()
    backend = "the rehearsal has taken it away" if kernel == "absent" else CudaBackend(gpu, SMALL)
    selection.fused_backend = lambda device: backend
    for name, replacement in _cuda_functions(gpu).items():
        getattr(torch.cuda, name)  # a name that torch lacks must not work here either
        setattr(torch.cuda, name, replacement)
    torch.accelerator.current_accelerator = lambda check_available=False: None  # asks the driver
    torch.profiler.profile = _profiler(gpu)
    _CardIsTheCpu().__enter__()

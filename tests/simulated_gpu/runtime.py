"""The calls of CUDA's runtime and driver that CuPy makes for kilonet. Their annotations are their C signatures.

Work runs as soon as it is queued, unless a graph is capturing it. The emulator is what looks for races.
"""

import ctypes
import itertools
import os
import re
import threading
import time
from collections import defaultdict
from ctypes import POINTER, c_char_p, c_float, c_int, c_size_t, c_uint, c_void_p
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from cuda.bindings import driver, runtime

from tests.simulated_gpu.cubins import PTX_MARK
from tests.simulated_gpu.errors import SimulationError
from tests.simulated_gpu.kernels import Kernel, kernels_in
from tests.simulated_gpu.machine import CARDS, current_machine
from tests.simulated_gpu.memory import Memory

Status, Attribute, Copy = runtime.cudaError_t, runtime.cudaDeviceAttr, runtime.cudaMemcpyKind
_MAX_DYNAMIC_SHARED = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
_DEFAULT_SHARED_BYTES = 48 << 10
_MAX_GRID = (2**31 - 1, 65535, 65535)

Out = POINTER(c_void_p)


@dataclass
class Resource:
    device: int


@dataclass
class Stream(Resource):
    captured: list | None = None


@dataclass
class Event(Resource):
    is_timed: bool
    recorded_at: float | None = None


@dataclass
class Graph(Resource):
    work: list


@dataclass
class Module(Resource):
    kernels: dict
    functions: dict = field(default_factory=dict)


@dataclass
class Function(Resource):
    kernel: Kernel
    max_shared_bytes: int = _DEFAULT_SHARED_BYTES


def _require(condition, problem, status=Status.cudaErrorInvalidValue):
    if not condition:
        raise SimulationError(problem, status)


def _card():
    return CARDS[current_machine().card]


def visible_gpus():
    """Returns the machine's indices of the GPUs that CUDA_VISIBLE_DEVICES leaves visible."""
    gpus = range(current_machine().gpus)
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return list(gpus)
    return [int(word) for word in itertools.takewhile(list(map(str, gpus)).__contains__, listed.split(","))]


class Runtime:
    def __init__(self):
        self.memories, self.pinned = defaultdict(Memory), Memory()
        self._resources, self._handles = {}, itertools.count(4096)
        self._thread = threading.local()
        self._captures = 0

    @property
    def device(self):
        """The calling thread's current GPU."""
        return getattr(self._thread, "device", 0)

    @device.setter
    def device(self, index):
        self._thread.device = index

    def new(self, resource):
        self._resources[handle := next(self._handles)] = resource
        return handle

    def get(self, handle, kind, *, on_current_device=True):
        resource, status = self._resources.get(handle), Status.cudaErrorInvalidResourceHandle
        _require(isinstance(resource, kind), f"{handle} is no live {kind.__name__}", status)
        if on_current_device and resource.device != self.device:
            raise SimulationError(f"a {kind.__name__} of GPU {resource.device} is used on GPU {self.device}", status)
        return resource

    def destroy(self, handle: c_void_p):
        del self._resources[handle]

    cudaStreamDestroy = cudaEventDestroy = cudaGraphDestroy = cudaGraphExecDestroy = cuModuleUnload = destroy

    def uncaptured(self, stream):
        problem, status = "graph capture does not allow this", Status.cudaErrorStreamCaptureUnsupported
        _require(self.get(stream, Stream).captured is None, problem, status)

    def _queue(self, stream, work):
        captured = self.get(stream, Stream).captured
        return work() if captured is None else captured.append(work)

    # Devices

    def cudaDriverGetVersion(self, version: POINTER(c_int)):
        version[0] = runtime.CUDART_VERSION if current_machine().gpus else 0

    def cudaRuntimeGetVersion(self, version: POINTER(c_int)):
        version[0] = runtime.CUDART_VERSION

    def cudaGetLastError(self):
        """Reports no error, as each call has already returned its own."""

    def cudaGetDeviceCount(self, count: POINTER(c_int)):
        _require(visible_gpus(), "no CUDA-capable device is detected", Status.cudaErrorNoDevice)
        count[0] = len(visible_gpus())

    def cudaGetDevice(self, device: POINTER(c_int)):
        device[0] = self.device

    def cudaSetDevice(self, device: c_int):
        _require(0 <= device < len(visible_gpus()), "invalid device ordinal", Status.cudaErrorInvalidDevice)
        current_machine().note("set device", gpu=visible_gpus()[device])
        self.device = device

    def cudaGetDeviceProperties(self, target: c_void_p, device: c_int):
        card, properties = _card(), runtime.cudaDeviceProp(_ptr=target)
        properties.name = f"Simulated {current_machine().card}{current_machine().revision}".encode().ljust(256, b"\0")
        properties.major, properties.minor = divmod(card.capability, 10)
        properties.totalGlobalMem = card.memory_gib << 30
        properties.integrated = card.integrated
        properties.multiProcessorCount = card.multiprocessors
        properties.sharedMemPerMultiprocessor = card.shared_kib << 10
        properties.sharedMemPerBlockOptin = card.max_block_shared_bytes

    def cudaDeviceGetAttribute(self, value: POINTER(c_int), attribute: c_int, device: c_int):
        major, minor = divmod(_card().capability, 10)
        known = {Attribute.cudaDevAttrComputeCapabilityMajor: major, Attribute.cudaDevAttrComputeCapabilityMinor: minor}
        _require(attribute in known, f"the simulated GPU does not know {Attribute(attribute).name}")
        value[0] = known[attribute]

    def cudaDeviceGetPCIBusId(self, target: c_void_p, length: c_int, device: c_int):
        ctypes.memmove(target, b"0000:%02d:00.0\0" % visible_gpus()[device], 13)

    def cudaDeviceSynchronize(self):
        _require(not self._captures, "graph capture does not allow waiting", Status.cudaErrorStreamCaptureUnsupported)

    # Memory

    def free_bytes(self):
        others = round(current_machine().used_gib * 2**30)
        return (_card().memory_gib << 30) - others - self.memories[self.device].used_bytes

    def cudaMemGetInfo(self, free: POINTER(c_size_t), total: POINTER(c_size_t)):
        free[0], total[0] = self.free_bytes(), _card().memory_gib << 30

    def allocate(self, nbytes):
        _require(nbytes <= self.free_bytes(), "out of memory", Status.cudaErrorMemoryAllocation)
        memory, machine = self.memories[self.device], current_machine()
        address = memory.allocate(nbytes, poisoned=machine.executes)
        machine.note("allocate", gpu=visible_gpus()[self.device], used_bytes=memory.used_bytes)
        return address

    def cudaMalloc(self, address: Out, nbytes: c_size_t):
        address[0] = self.allocate(nbytes)

    def cudaFree(self, address: c_void_p):
        _require(not self._captures, "graph capture does not allow freeing", Status.cudaErrorStreamCaptureUnsupported)
        owners = [memory for memory in self.memories.values() if memory.owns(address)]
        _require(owners, f"{address:#x} is no live allocation")
        owners[0].free(address)

    def cudaHostAlloc(self, address: Out, nbytes: c_size_t, flags: c_uint):
        address[0] = self.pinned.allocate(nbytes, poisoned=current_machine().executes)

    def cudaFreeHost(self, address: c_void_p):
        self.pinned.free(address)

    def cudaMemsetAsync(self, address: c_void_p, value: c_int, nbytes: c_size_t, stream: c_void_p):
        def fill():
            self.memories[self.device].check(address, nbytes, "the current GPU")
            if current_machine().executes:  # otherwise it would touch every page of an arena, which has zeros already
                ctypes.memset(address, value, nbytes)

        self._queue(stream, fill)

    def cudaMemcpyAsync(self, target: c_void_p, source: c_void_p, nbytes: c_size_t, kind: c_int, stream: c_void_p):
        device, host = (self.memories[self.device], "the current GPU"), (self.pinned, "pinned memory")
        ends = {
            Copy.cudaMemcpyHostToDevice: (device, host),
            Copy.cudaMemcpyDeviceToHost: (host, device),
            Copy.cudaMemcpyDeviceToDevice: (device, device),
        }[kind]

        def copy():
            for address, (memory, what) in zip((target, source), ends, strict=True):
                memory.check(address, nbytes, what)
            ctypes.memmove(target, source, nbytes)

        self._queue(stream, copy)

    # Streams, events and graphs

    def cudaStreamCreateWithPriority(self, stream: Out, flags: c_uint, priority: c_int):
        stream[0] = self.new(Stream(self.device))

    def cudaEventCreateWithFlags(self, event: Out, flags: c_uint):
        event[0] = self.new(Event(self.device, is_timed=not flags & runtime.cudaEventDisableTiming))

    def cudaEventRecord(self, event: c_void_p, stream: c_void_p):
        self.uncaptured(stream)
        self.get(event, Event).recorded_at = time.perf_counter()

    def cudaEventSynchronize(self, event: c_void_p):
        self.get(event, Event, on_current_device=False)

    def cudaStreamWaitEvent(self, stream: c_void_p, event: c_void_p, flags: c_uint):
        self.uncaptured(stream)
        self.get(event, Event)

    def cudaEventElapsedTime(self, milliseconds: POINTER(c_float), start: c_void_p, end: c_void_p):
        first, last = events = [self.get(handle, Event) for handle in (start, end)]
        _require(all(event.is_timed and event.recorded_at for event in events), "an event has no time")
        milliseconds[0] = 1e3 * (last.recorded_at - first.recorded_at)

    def cudaStreamBeginCapture(self, stream: c_void_p, mode: c_int):
        self.uncaptured(stream)
        self.get(stream, Stream).captured = []
        self._captures += 1

    def cudaStreamEndCapture(self, stream: c_void_p, graph: Out):
        own = self.get(stream, Stream)
        _require(own.captured is not None, "the stream is not capturing")
        graph[0], own.captured = self.new(Graph(self.device, own.captured)), None
        self._captures -= 1

    def cudaGraphInstantiate(self, executable: Out, graph: c_void_p):
        executable[0] = self.new(self.get(graph, Graph))

    def cudaGraphLaunch(self, graph: c_void_p, stream: c_void_p):
        self.uncaptured(stream)
        for work in self.get(graph, Graph).work:
            work()

    # Kernels

    def cuModuleLoad(self, module: Out, path: c_char_p):
        cubin, _, ptx = Path(os.fsdecode(path)).read_bytes().partition(PTX_MARK)
        _require(cubin.startswith(b"\x7fELF") and ptx, f"{path} is not a cubin that was compiled on the simulated GPU")
        text = ptx.rstrip(b"\0").decode()
        target = re.search(r"\.target sm_(\d+)", text)[1]
        _require(
            int(target) == _card().capability, f"the code is for sm_{target}", Status.cudaErrorNoKernelImageForDevice
        )
        module[0] = self.new(Module(self.device, kernels_in(text)))

    def cuModuleGetFunction(self, function: Out, module: c_void_p, name: c_char_p):
        own = self.get(module, Module)
        _require(name.decode() in own.kernels, f"there is no kernel {name}", Status.cudaErrorSymbolNotFound)
        if name not in own.functions:
            own.functions[name] = self.new(Function(self.device, own.kernels[name.decode()]))
        function[0] = own.functions[name]

    def cuFuncGetAttribute(self, value: POINTER(c_int), attribute: c_int, function: c_void_p):
        _require(attribute == _MAX_DYNAMIC_SHARED, f"the simulated GPU does not know function attribute {attribute}")
        value[0] = self.get(function, Function).max_shared_bytes

    def cuFuncSetAttribute(self, function: c_void_p, attribute: c_int, value: c_int):
        _require(attribute == _MAX_DYNAMIC_SHARED, f"the simulated GPU does not know function attribute {attribute}")
        _require(value <= _card().max_block_shared_bytes, f"a block cannot have {value} bytes of shared memory")
        self.get(function, Function).max_shared_bytes = value

    def cuLaunchKernel(
        self,
        function: c_void_p,
        grid_x: c_uint,
        grid_y: c_uint,
        grid_z: c_uint,
        threads: c_uint,
        threads_y: c_uint,
        threads_z: c_uint,
        shared_bytes: c_uint,
        stream: c_void_p,
        arguments: POINTER(c_void_p),
    ):
        own, grid = self.get(function, Function), (grid_x, grid_y, grid_z)
        entry = own.kernel.entry
        _require(
            all(0 < size <= most for size, most in zip(grid, _MAX_GRID, strict=True)), f"{entry.name}: grid {grid}"
        )
        _require(0 < threads <= entry.max_threads, f"{entry.name}: {threads} threads are past its launch bounds")
        _require(shared_bytes <= own.max_shared_bytes, f"{entry.name}: {shared_bytes} shared bytes are past its limit")
        _require((threads % 32, threads_y, threads_z) == (0, 1, 1), "the simulated GPU takes one row of whole warps")
        graph = self.get(stream, Stream).captured
        facts = {"name": entry.name, "tensor_cores": own.kernel.uses_tensor_cores, "in_graph": graph is not None}
        self._queue(
            stream,
            partial(self._run, own.kernel, own.kernel.pack(arguments), grid, threads, shared_bytes, facts, graph),
        )

    def _run(self, kernel, parameters, grid, threads, shared_bytes, facts, graph):
        is_timed = graph is not None and len(graph) == 1  # the tuner times graphs of one kernel
        current_machine().note("kernel", **facts, is_timed=is_timed, threads=threads, shared_bytes=shared_bytes)
        if current_machine().executes:
            kernel.run(parameters, grid, threads, shared_bytes, self.memories[self.device].ranges())

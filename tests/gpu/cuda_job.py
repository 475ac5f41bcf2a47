"""A CUDA job that needs only the driver. It runs a kernel, and prints what it was given as JSON.

`cuda_job.py BYTES [SECONDS]` also tries to allocate that much, and holds it for that long.
"""

import ctypes
import json
import sys
import time
import uuid
from ctypes import byref, c_int, c_size_t, c_uint, c_uint64, c_void_p

SQUARES = b"""
.version 6.0
.target sm_50
.address_size 64
.visible .entry squares(.param .u64 out) {
    .reg .u32 i, square;
    .reg .u64 base, offset, at;
    ld.param.u64 base, [out];
    cvta.to.global.u64 base, base;
    mov.u32 i, %tid.x;
    mul.lo.u32 square, i, i;
    mul.wide.u32 offset, i, 4;
    add.u64 at, base, offset;
    st.global.u32 [at], square;
    ret;
}
"""
THREADS, MULTIPROCESSOR_COUNT = 256, 16

cuda = ctypes.CDLL("libcuda.so.1")


def call(name, *arguments):
    if code := getattr(cuda, name)(*arguments):
        sys.exit(f"{name} failed with CUDA error {code}")


def main(size, seconds="0"):
    count, device, processors = c_int(), c_int(), c_int()
    context, module, kernel, out = c_void_p(), c_void_p(), c_void_p(), c_uint64()
    name, squares = ctypes.create_string_buffer(16), (c_uint * THREADS)()
    call("cuInit", 0)
    call("cuDeviceGetCount", byref(count))
    call("cuDeviceGet", byref(device), 0)
    call("cuDeviceGetUuid", name, device)
    call("cuDevicePrimaryCtxRetain", byref(context), device)
    call("cuCtxSetCurrent", context)
    call("cuDeviceGetAttribute", byref(processors), MULTIPROCESSOR_COUNT, device)
    call("cuModuleLoadData", byref(module), SQUARES)
    call("cuModuleGetFunction", byref(kernel), module, b"squares")
    call("cuMemAlloc_v2", byref(out), c_size_t(4 * THREADS))
    parameters = (c_void_p * 1)(ctypes.addressof(out))
    call("cuLaunchKernel", kernel, 1, 1, 1, THREADS, 1, 1, 0, None, parameters, None)
    call("cuMemcpyDtoH_v2", squares, out, c_size_t(4 * THREADS))
    found = {
        "devices": count.value,
        "uuid": f"GPU-{uuid.UUID(bytes=name.raw)}",
        "processors": processors.value,
        "is_right": list(squares) == [i * i for i in range(THREADS)],
        "has_allocated": not cuda.cuMemAlloc_v2(byref(c_uint64()), c_size_t(int(size))),
    }
    print(json.dumps(found), flush=True)
    time.sleep(float(seconds))


main(*sys.argv[1:])

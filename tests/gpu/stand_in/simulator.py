"""Runs CUDA source on the CPU, built by g++. The threads of a block are coroutines, which meet at its barriers."""

import ctypes
import hashlib
import os
import re
import subprocess
import tempfile
import threading
from functools import cache
from pathlib import Path

import numpy as np

FOLDER = "LOCOGRAD_TEST_KERNELS"  # an environment variable, so that workers share the folder

_SCHEDULER = r"""
#include <ucontext.h>
static ucontext_t home, threads[1024];
static char stacks[1024][1 << 15];
static bool ended[1024];
static unsigned current;
static void (*body)(void**);
static void** arguments;
static void start() { body(arguments); ended[current] = true; }
static void barrier() { swapcontext(&threads[current], &home); }

// Gives 1 if some threads of a block ended while others waited at a barrier.
extern "C" int launch(void (*entry)(void**), void** given, unsigned* where, void (**hook)(), unsigned blocks,
                      unsigned size, int has_barriers) {
  body = entry, arguments = given, *hook = barrier, where[2] = size, where[3] = blocks;
  for (where[1] = 0; where[1] < blocks; where[1]++) {
    if (!has_barriers) {
      for (where[0] = size; where[0]--;) entry(given);
      continue;
    }
    for (unsigned i = 0; i < size; i++) {
      getcontext(&threads[i]);
      threads[i].uc_stack.ss_sp = stacks[i], threads[i].uc_stack.ss_size = sizeof stacks[i];
      threads[i].uc_link = &home, ended[i] = false;
      makecontext(&threads[i], start, 0);
    }
    for (unsigned done = 0; !done;) {
      for (current = 0; current < size; done += ended[current++]) {
        where[0] = current;
        swapcontext(&home, &threads[current]);
      }
      if (done && done < size) return 1;
    }
  }
  return 0;
}
"""
_FUNCTIONS = "exp expm1 log log1p tanh erf sqrt fabs floor ceil trunc rint copysign"
_SHIM = """
struct Index { unsigned x; };
extern "C" { Index where[4]; void (*__syncthreads)(); }
#define threadIdx where[0]
#define blockIdx where[1]
#define blockDim where[2]
#define gridDim where[3]
#define __global__
#define __device__ static
#define __shared__ static
#define __launch_bounds__(threads)
static double __longlong_as_double(long long bits) { double x; __builtin_memcpy(&x, &bits, 8); return x; }
static float __uint_as_float(unsigned bits) { float x; __builtin_memcpy(&x, &bits, 4); return x; }
static unsigned __float_as_uint(float x) { unsigned bits; __builtin_memcpy(&bits, &x, 4); return bits; }
static inline float from_float16(unsigned short h) {
  const float size = (h & 0x7c00) == 0x7c00 ? __uint_as_float(0x7f800000 | (h & 0x3ff) << 13)
                                            : __uint_as_float((h & 0x7fff) << 13) * 0x1p112f;
  return h >> 15 ? -size : size;
}
static inline unsigned short to_float16(float x) {
  const float size = __builtin_fabsf(x);
  const unsigned sign = __float_as_uint(x) >> 16 & 0x8000, bits = __float_as_uint(size);
  if (!(size < 65520)) return sign | (x != x ? 0x7e00 : 0x7c00);
  if (size < 0x1p-14f) return sign | (__float_as_uint(size + 0.5f) & 0x7ff);
  return sign | (bits - (112 << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
}
""" + "".join(f"#define {name}{f} __builtin_{name}{f}\n" for name in _FUNCTIONS.split() for f in ("", "f"))
_INTEGERS = {"char": 1, "short": 2, "int": 4, "long long": 8}
_DTYPES = {
    "bool": "?",
    "float": "f4",
    "double": "f8",
    "int": "i4",
    "long long": "i8",
    "Copies": "V3840",
    **{
        f"{sign} {name}": f"{sign[0].replace('s', 'i')}{size}"
        for sign in ("signed", "unsigned")
        for name, size in _INTEGERS.items()
    },
}
_ONE_AT_A_TIME = threading.Lock()


def _path_for(text, suffix):
    return Path(os.environ[FOLDER]) / (hashlib.sha256(text.encode()).hexdigest()[:24] + suffix)


def _kept(source):
    """g++ reads the very file that NVRTC will, so no kernel runs here and escapes it."""
    draft = _path_for(source, f".{os.getpid()}-{threading.get_ident()}")
    draft.write_text(source)
    return draft.replace(_path_for(source, ".cu"))


def _built(text):
    path = _path_for(text, ".so")
    if not path.exists():
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            options = ["-shared", "-fPIC", "-pipe", "-nostdlib", "-fno-exceptions", "-ffp-contract=off"]
            command = ["g++", *options, "-x", "c++", "-", "-o", f"{folder}/new"]
            result = subprocess.run(command, input=text, text=True, capture_output=True)
            assert result.returncode == 0, result.stderr
            os.replace(f"{folder}/new", path)
    return ctypes.CDLL(str(path))


@cache
def _scheduler():
    ctypes.CDLL("libm.so.6", ctypes.RTLD_GLOBAL)  # kernels link to nothing, which builds them three times as fast
    return _built(_SCHEDULER)


class Kernel:
    def __init__(self, source, name):
        listed = re.search(rf"{name}\((.*)\) {{", source)[1].replace("const ", "").replace(" __restrict__", "")
        self.types = [parameter.rsplit(" ", 1)[0] for parameter in listed.split(", ")]
        self.has_barriers = "__syncthreads" in source
        unpacked = ", ".join(f"*({kind}*)given[{i}]" for i, kind in enumerate(self.types))
        entry = f'extern "C" void entry(void** given) {{ {name}({unpacked}); }}'
        self.scheduler = _scheduler()
        self.library = _built(f'{_SHIM}#include "{_kept(source)}"\n{entry}')

    def launch(self, blocks, threads, arguments):
        """Arrays are passed as pointers, and NumPy's scalars by value. CUDA checks no types, so this does."""
        assert 0 < blocks < 1 << 31 and 0 < threads <= 1024
        slots = []
        for kind, value in zip(self.types, arguments, strict=True):
            dtype = np.dtype(_DTYPES[kind.rstrip("*")])
            if kind.endswith("*") and type(value) is np.uint64 and not value:
                slots.append(np.array(value))
                continue
            assert isinstance(value, np.ndarray if kind.endswith("*") else np.generic), (kind, type(value))
            is_raw = (
                dtype.kind == "V" or (kind.endswith("*") and dtype.kind == "u")
            ) and dtype.itemsize == value.itemsize
            assert value.dtype == dtype or is_raw, (kind, value.dtype)
            slots.append(np.array(value.ctypes.data, np.uint64) if kind.endswith("*") else np.array(value))
        given = (ctypes.c_void_p * len(slots))(*(slot.ctypes.data for slot in slots))
        where, hook = (ctypes.byref(ctypes.c_char.in_dll(self.library, name)) for name in ("where", "__syncthreads"))
        with _ONE_AT_A_TIME:
            diverged = self.scheduler.launch(self.library.entry, given, where, hook, blocks, threads, self.has_barriers)
        assert not diverged, "not all threads of a block came to a barrier"

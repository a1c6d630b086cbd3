"""Compiles CUDA source to machine code, which needs no GPU."""

from contextlib import suppress

from cupy.cuda import nvrtc

from locograd._kernels.cuda.compiler import NAME, OPTIONS

_ARCHITECTURE = "sm_75"  # the oldest that CUDA 13 has; no kernel differs between them
_UNOPTIMISED = "--Ofast-compile=max"  # the code is never run, and optimising it would take most of the time


def _machine_code(source):
    """Raises with the compiler's log."""
    program = nvrtc.createProgram(source, "kernel.cu", (), ())
    try:
        nvrtc.compileProgram(program, [*OPTIONS, "-ftz=true", _UNOPTIMISED, f"-arch={_ARCHITECTURE}"])
        return nvrtc.getCUBIN(program)
    except nvrtc.NVRTCError as error:
        raise AssertionError(nvrtc.getProgramLog(program)) from error
    finally:
        nvrtc.destroyProgram(program)


def compile_new_kernels(folder):
    """Those in the simulator's folder that no process has taken; together, since a program has a large fixed cost."""
    paths, sources = list(folder.glob("*.cu")), {}
    assert paths, f"there are no kernels in {folder}"
    for path in paths:
        with suppress(FileExistsError):
            path.with_suffix(".taken").touch(exist_ok=False)
            name = f"kernel_{path.stem}"
            sources[name] = f'#line 1 "{path}"\n' + path.read_text().replace(NAME, name)
    if sources:
        code = _machine_code("".join(sources.values()))
        missing = [name for name in sources if f".text.{name}".encode() not in code]
        assert not missing, f"NVRTC made no {_ARCHITECTURE} code for {missing}"

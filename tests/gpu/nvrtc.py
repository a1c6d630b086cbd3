"""Compiles CUDA source to machine code, which needs no GPU."""

from contextlib import suppress

from cupy.cuda import nvrtc

from locograd._kernels.cuda.launching import NAME, OPTIONS

ARCHITECTURES = ("sm_80", "sm_90")


def compile_for_gpus(source):
    """Raises with the compiler's log."""
    for architecture in ARCHITECTURES:
        program = nvrtc.createProgram(source, "kernel.cu", (), ())
        try:
            nvrtc.compileProgram(program, [*OPTIONS, "-ftz=true", f"-arch={architecture}"])
            assert nvrtc.getCUBIN(program).startswith(b"\x7fELF")
        except nvrtc.NVRTCError as error:
            raise AssertionError(nvrtc.getProgramLog(program)) from error
        finally:
            nvrtc.destroyProgram(program)


def compile_new_kernels(folder):
    """Those that any process has launched since the last call; together, since each program has a large fixed cost."""
    sources = []
    for path in folder.glob("*.cu"):
        with suppress(FileExistsError):
            path.with_suffix(".taken").touch(exist_ok=False)
            sources.append(f'#line 1 "{path}"\n' + path.read_text().replace(NAME, f"kernel_{path.stem}"))
    if sources:
        compile_for_gpus("".join(sources))

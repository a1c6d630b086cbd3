"""Pass 3: compiles a stage into a program of calls on registers, with tiles and fused kernels. Start with `program`."""

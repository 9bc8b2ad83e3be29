"""From structured loop IR to running machine code.

Start at `driver`, which takes a program through these in order: `passes` (structured to flat IR), a `generator`
(`llvm` or `c`), the disk `cache`, and the `loader`. `runtime_library` is the native code that programs call, `export`
writes them for use without Python, `registry` lists the back ends, and `device` says where code runs.
`tools` runs external compilers, and `triton` prints and compiles code for GPUs.
It may import `ir`, `arrays` and `support`.
"""

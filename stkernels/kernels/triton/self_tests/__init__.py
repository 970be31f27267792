"""For each kernel, a small problem that runs the same compiled code as a real launch.

Triton compiles a kernel again whenever an integer changes between 1, a multiple of 16 and any
other value, or a pointer changes its alignment. A self-test preserves all of those, and compares
the result with float64. (An integer of 2³¹ or more also gets new code, which no small problem
reaches.)
"""

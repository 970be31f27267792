"""`python -m benchmarks.startup`: prints the seconds of AGCRN's first training step on a GPU.

That includes importing Triton, compiling or loading the kernels, and their self-tests.
"""

import torch

from . import machine, workloads

if __name__ == "__main__":
    workload = workloads.agcrn(307, 64)
    # CUDA, cuBLAS and autograd start up whatever the model is.
    (torch.ones(8, 8, device=machine.DEVICE, requires_grad=True) ** 2).matrix_power(
        2
    ).sum().backward()
    step = workloads.make_step(workload.forwards["stkernels"], workload.leaves, "train")
    print(f"{machine.seconds(step):.1f}")

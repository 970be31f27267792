#pragma once

#include <cuda_runtime.h>

namespace stkernels::cuda {

// Runs `body` with `device` current, which this thread's need not be. Returns its error, or null.
template <class Body>
const char* on_device(int device, Body body) {
  int previous;
  cudaError_t error = cudaGetDevice(&previous);
  if (error == cudaSuccess) error = cudaSetDevice(device);
  if (error == cudaSuccess) {
    error = body();
    if (previous != device) cudaSetDevice(previous);
  }
  cudaGetLastError();  // or the next launch would report it as its own
  return error == cudaSuccess ? nullptr : cudaGetErrorString(error);
}

}  // namespace stkernels::cuda

// Finds out whether the driver can load this build's code for a card, without launching any.
#include <cuda_runtime.h>

#include "device.h"
#include "interface.h"

namespace stkernels::cuda {

// Built for the same architectures as every other kernel, so it loads exactly when they do.
__global__ void probe() {}

int toolkit_version() { return CUDART_VERSION; }

const char* obstacle(int device) {
  cudaFuncAttributes attributes;
  return on_device(device, [&] { return cudaFuncGetAttributes(&attributes, probe); });
}

}  // namespace stkernels::cuda

// What the CUDA sources offer to their bindings, which the host compiler builds.
#pragma once

#include "../attention/problem.h"
#include "../information/problem.h"

namespace stkernels::cuda {

// The toolkit that built the kernels, as 1000 · major + 10 · minor.
int toolkit_version();

// Why this build's kernels cannot run on `device`, or null when they can.
const char* obstacle(int device);

// The floats that `attend` needs as its workspace.
int64_t attention_workspace(const Attention& problem);

// Queues a pass over edge lists on `stream`. Returns why it could not, or null.
const char* attend(const Attention& problem, int device, void* stream);

// The same two for nearest-neighbour information.
int64_t information_workspace(const Information& problem);
const char* information(const Information& problem, int device, void* stream);

}  // namespace stkernels::cuda

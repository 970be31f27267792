// stkernels._cuda. It links the CUDA runtime statically, and loads without a driver.
#include <stdexcept>

#include "../attention/binding.h"
#include "../information/binding.h"
#include "interface.h"

namespace stkernels {

static void attend(Attention problem, const std::vector<int64_t>& addresses, int device,
                   uintptr_t stream) {
  fill_attention(problem, Addresses(addresses));
  if (const char* error = cuda::attend(problem, device, reinterpret_cast<void*>(stream)))
    throw std::runtime_error(error);
}

static void information(Information problem, uintptr_t workspace, int device, uintptr_t stream) {
  problem.workspace = reinterpret_cast<void*>(workspace);
  if (const char* error = cuda::information(problem, device, reinterpret_cast<void*>(stream)))
    throw std::runtime_error(error);
}

}  // namespace stkernels

PYBIND11_MODULE(_cuda, module) {
  using namespace stkernels;
  bind_attention(module);
  bind_information(module);
  module.def("toolkit_version", &cuda::toolkit_version);
  module.def("obstacle", &cuda::obstacle);
  module.def("attention_workspace", &cuda::attention_workspace);
  module.def("attend", &attend, pybind11::call_guard<pybind11::gil_scoped_release>());
  module.def("information_workspace", &cuda::information_workspace);
  module.def("information", &information, pybind11::call_guard<pybind11::gil_scoped_release>());
}

// stkernels._launcher: launches a recorded list of GPU kernels in one call.
// The driver's entry points come from Python, so it builds without the CUDA toolkit.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <array>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

namespace stkernels {

// CUlaunchAttribute and CUlaunchConfig of cuda.h, whose layout is part of the driver's ABI.
struct LaunchAttribute {
  int id;
  alignas(8) int value[16];
};
struct LaunchConfig {
  std::array<unsigned, 3> grid, block;
  unsigned shared_bytes;
  void* stream;
  LaunchAttribute* attributes;
  unsigned attribute_count;
};
static_assert(sizeof(LaunchAttribute) == 72 && sizeof(LaunchConfig) == 56);
constexpr int kProgrammaticStreamSerialization = 6;

struct Driver {
  int (*launch_kernel)(const LaunchConfig*, void* function, void** parameters, void** extra);
  int (*push_context)(void* context);
  int (*pop_context)(void** context);
  int (*get_error_string)(int result, const char** message);

  void check_result(int result) const {
    if (result == 0) return;
    const char* message = nullptr;
    get_error_string(result, &message);
    throw std::runtime_error("CUDA error " + std::to_string(result) + ": " +
                             (message ? message : "unknown"));
  }
};

struct KernelLaunch {
  uintptr_t function;
  std::array<unsigned, 3> grid;
  unsigned thread_count, shared_bytes;
  bool uses_pdl;
  // Each parameter's bits, in the low bytes. A pointer holds its offset into a buffer.
  std::vector<uint64_t> parameters;
  std::vector<std::pair<size_t, size_t>> pointers;  // (parameter index, buffer index)
};

struct LaunchList {
  Driver driver;
  uintptr_t context;
  std::vector<KernelLaunch> launches;

  void run(const std::vector<uint64_t>& buffer_addresses, uintptr_t stream) const {
    // The calling thread may have another device's context, or none.
    driver.check_result(driver.push_context(reinterpret_cast<void*>(context)));
    struct ContextGuard {
      const Driver& driver;
      ~ContextGuard() {
        void* popped;
        driver.pop_context(&popped);
      }
    } guard{driver};

    LaunchAttribute pdl{kProgrammaticStreamSerialization, {1}};
    std::vector<uint64_t> values;
    std::vector<void*> parameters;
    for (const KernelLaunch& launch : launches) {
      values = launch.parameters;
      for (auto [parameter, buffer] : launch.pointers)
        values.at(parameter) += buffer_addresses.at(buffer);
      parameters.clear();
      for (uint64_t& value : values) parameters.push_back(&value);
      LaunchConfig config{launch.grid, {launch.thread_count, 1, 1}, launch.shared_bytes,
                          reinterpret_cast<void*>(stream), &pdl, launch.uses_pdl};
      void* function = reinterpret_cast<void*>(launch.function);
      driver.check_result(driver.launch_kernel(&config, function, parameters.data(), nullptr));
    }
  }
};

template <typename Function>
static void bind_function(Function& function, uintptr_t address) {
  function = reinterpret_cast<Function>(address);
}

}  // namespace stkernels

PYBIND11_MODULE(_launcher, module) {
  using namespace stkernels;
  namespace py = pybind11;
  py::class_<Driver>(module, "Driver")
      .def(py::init([](uintptr_t launch, uintptr_t push, uintptr_t pop, uintptr_t describe) {
             Driver driver;
             bind_function(driver.launch_kernel, launch);
             bind_function(driver.push_context, push);
             bind_function(driver.pop_context, pop);
             bind_function(driver.get_error_string, describe);
             return driver;
           }),
           py::arg("cuLaunchKernelEx"), py::arg("cuCtxPushCurrent_v2"),
           py::arg("cuCtxPopCurrent_v2"), py::arg("cuGetErrorString"));
  py::class_<KernelLaunch>(module, "KernelLaunch")
      .def(py::init<uintptr_t, std::array<unsigned, 3>, unsigned, unsigned, bool,
                    std::vector<uint64_t>, std::vector<std::pair<size_t, size_t>>>(),
           py::arg("function"), py::arg("grid"), py::arg("thread_count"), py::arg("shared_bytes"),
           py::arg("uses_pdl"), py::arg("parameters"), py::arg("pointers"));
  py::class_<LaunchList>(module, "LaunchList")
      .def(py::init<Driver, uintptr_t, std::vector<KernelLaunch>>(), py::arg("driver"),
           py::arg("context"), py::arg("launches"))
      .def("run", &LaunchList::run, py::call_guard<py::gil_scoped_release>());
}

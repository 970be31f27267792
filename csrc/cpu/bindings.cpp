// stkernels._cpu. It takes addresses, sizes and strides, so it does not link against torch.
// stkernels/kernels/cpp is its only caller, and vouches for them.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <array>
#include <memory>
#include <stdexcept>
#include <string_view>
#include <vector>

#if defined(__linux__)
#include <sys/mman.h>
#include <unistd.h>
#endif

#include "../attention/binding.h"
#include "../information/binding.h"
#include "interface.h"
#include "program.h"

namespace py = pybind11;

namespace stkernels {

void* thread_scratch(size_t bytes) {
  struct alignas(64) Line {
    char bytes[64];
  };
  thread_local std::vector<Line> lines;
  if (lines.size() * sizeof(Line) < bytes) lines.resize(bytes / sizeof(Line) + 1);
  return lines.data();
}

namespace {

// The kernels that this processor can run, fastest first.
py::dict instruction_sets() {
  py::dict sets;
  const auto add = [&](const char* name, const CpuKernels& kernels) {
    sets[name] = py::cast(&kernels, py::return_value_policy::reference);
  };
#if defined(STK_X86)
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  if (has_avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512bw"))
    add("avx512", avx512::kernels);
  if (has_avx2) add("avx2", avx2::kernels);
#endif
  add("baseline", baseline::kernels);
  return sets;
}

// Whether the AVX-512 kernels can multiply bf16, and gain by it. That is measured only for AMD.
bool has_bf16() {
#if defined(STK_BF16)
  return __builtin_cpu_supports("avx512bf16") && __builtin_cpu_is("amd");
#else
  return false;
#endif
}

// The addresses are each term's left and right, the addend if any, then the epilogue's operands.
// `halves` is for the left operands, the right ones and the result.
Call contraction(const CpuKernels& kernels, std::string_view layout, int epilogue, int operands,
                 bool has_addend, float scale, float addend_scale, bool bf16,
                 std::array<bool, 3> halves) {
  size_t read = 0;
  const auto number = [&] {
    int64_t value;
    if (layout.copy(reinterpret_cast<char*>(&value), 8, 8 * read++) != 8)
      throw std::invalid_argument("contraction: the layout is too short");
    return value;
  };
  const auto axis = [&] { return Axis{number(), number()}; };
  const auto operand = [&] { return Operand{nullptr, number(), axis(), axis()}; };
  Contraction shape = {number(), axis(), axis(), int(number())};
  if (shape.term_count > kMaxTerms || operands < 1 || operands > kMaxOperands)
    throw std::invalid_argument("contraction: wrong number of terms or operands");
  for (int t = 0; t < shape.term_count; ++t) shape.terms[t].depth = axis();
  for (int t = 0; t < shape.term_count; ++t)
    shape.terms[t].left = operand(), shape.terms[t].right = operand();
  if (has_addend) shape.addend = operand();
  std::generate_n(shape.operands, shape.operand_count = operands, operand);
  for (Term& term : shape.terms) term.left.half = halves[0], term.right.half = halves[1];
  shape.operands[0].half = halves[2];
  shape.epilogue = Epilogue(epilogue);
  shape.scale = scale, shape.addend_scale = addend_scale, shape.bf16 = bf16;
  return {[&kernels, shape, has_addend](Addresses addresses, int threads) {
    Contraction problem = shape;
    for (int t = 0; t < problem.term_count; ++t)
      addresses.fill(problem.terms[t].left.data, problem.terms[t].right.data);
    if (has_addend) addresses.fill(problem.addend.data);
    for (int i = 0; i < problem.operand_count; ++i) addresses.fill(problem.operands[i].data);
    kernels.contract(problem, threads);
  }};
}

Call adjacency(const CpuKernels& kernels, int64_t rows, int64_t nodes, int64_t depth) {
  return {[=, &kernels](Addresses addresses, int threads) {
    Adjacency problem = {rows, nodes, depth};
    addresses.fill(problem.receivers, problem.senders, problem.grad, problem.out);
    kernels.adjacency(problem, threads);
  }};
}

Call copy(const CpuKernels& kernels, std::array<std::array<int64_t, 3>, kCopyAxes> axes,
          float scale, bool accumulate, bool to_half, bool from_half) {
  return {[=, &kernels](Addresses addresses, int threads) {
    Copy problem = {{}, scale, accumulate, to_half, from_half};
    for (int a = 0; a < kCopyAxes; ++a) problem.axes[a] = {axes[a][0], axes[a][1], axes[a][2]};
    addresses.fill(problem.to, problem.from);
    kernels.copy(problem, threads);
  }};
}

Call attention(const CpuKernels& kernels, const Attention& shape, int64_t most_listed_edges,
               bool in_bands) {
  return {[=, &kernels](Addresses addresses, int threads) {
    Attention problem = shape;
    fill_attention(problem, addresses);
    kernels.attend(problem, {most_listed_edges, in_bands}, threads);
  }};
}

int64_t attention_workspace(const CpuKernels& kernels, const Attention& problem, bool in_bands,
                            int threads) {
  return kernels.attention_workspace(problem, {0, in_bands}, threads);
}

// The sizes are in the order of the fields.
PyramidLevel make_level(std::array<int64_t, 13> s, bool backward, bool bf16) {
  PyramidLevel level = {s[0], s[1], s[2], s[3],  s[4],  s[5], s[6],
                        s[7], s[8], s[9], s[10], s[11], s[12]};
  level.backward = backward, level.bf16 = bf16;
  return level;
}

// So are the addresses.
Call level(const CpuKernels& kernels, const PyramidLevel& shape) {
  return {[=, &kernels](Addresses addresses, int threads) {
    PyramidLevel l = shape;
    addresses.fill(l.x, l.next, l.checkpoints, l.last, l.grad_last, l.grad_next, l.grad_x);
    for (LevelWeights* w : {&l.weights, &l.partial_grads})
      addresses.fill(w->input, w->state, w->input_bias, w->state_bias, w->conv, w->conv_bias);
    addresses.fill(l.workspace);
    kernels.run_level(l, threads);
  }};
}

int64_t level_workspace(const CpuKernels& kernels, const PyramidLevel& level, int threads) {
  return kernels.level_workspace(level, threads);
}

int64_t level_parts(const CpuKernels& kernels, const PyramidLevel& level) {
  return kernels.level_parts(level);
}

void information(const CpuKernels& kernels, const Information& problem, int threads) {
  kernels.information(problem, threads);
}

double saturate(const CpuKernels& kernels, int64_t rounds, int threads) {
  return kernels.saturate(rounds, threads);
}

// Hints about the whole pages within a buffer, so a refusal is no error.
#if defined(MADV_HUGEPAGE) && defined(MADV_FREE)
constexpr int kHugePages = MADV_HUGEPAGE, kReclaimable = MADV_FREE, kUnused = MADV_DONTNEED;

template <int Advice>
void advise(uintptr_t address, size_t bytes) {
  const size_t page = Advice == kUnused ? sysconf(_SC_PAGESIZE) : 2 << 20;
  void* start = reinterpret_cast<void*>(address);
  if (std::align(page, page, start, bytes)) madvise(start, bytes / page * page, Advice);
}
#else
constexpr int kHugePages = 0, kReclaimable = 0, kUnused = 0;

template <int Advice>
void advise(uintptr_t, size_t) {}
#endif

}  // namespace
}  // namespace stkernels

PYBIND11_MODULE(_cpu, module) {
  using namespace stkernels;
  using without_gil = py::call_guard<py::gil_scoped_release>;
  py::enum_<Epilogue>(module, "Epilogue")
      .value("store", Epilogue::store)
      .value("gates", Epilogue::gates)
      .value("update", Epilogue::update)
      .value("update_backward", Epilogue::update_backward)
      .value("reset_backward", Epilogue::reset_backward);
  bind_attention(module);
  bind_information(module);
  py::class_<PyramidLevel>(module, "PyramidLevel").def(py::init(&make_level));
  py::class_<Call>(module, "Call").def("run", &Call::run, without_gil());
  py::class_<Program>(module, "Program")
      .def(py::init<std::vector<Program::Loop>>())
      .def("run", &Program::run, without_gil());
  py::class_<CpuKernels>(module, "Kernels")
      .def("contraction", &contraction)
      .def("adjacency", &adjacency)
      .def("copy", &copy)
      .def("attention", &attention)
      .def("attention_workspace", &attention_workspace)
      .def("level", &level)
      .def("level_workspace", &level_workspace)
      .def("level_parts", &level_parts)
      .def("information", &information, without_gil())
      .def("saturate", &saturate, without_gil());
  module.def("instruction_sets", &instruction_sets);
  module.attr("has_bf16") = has_bf16();
  module.def("advise_huge_pages", &advise<kHugePages>);
  module.def("advise_reclaimable", &advise<kReclaimable>);
  module.def("advise_unused", &advise<kUnused>);
#if defined(_OPENMP)
  module.attr("threaded") = true;
#else
  module.attr("threaded") = false;
#endif
}

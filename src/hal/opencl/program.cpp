// Programs, built from OpenCL C.
#include "hal/opencl/program.hpp"

#include <algorithm>
#include <array>

#include "base/check.hpp"
#include "hal/command_checks.hpp"
#include "hal/opencl/memory.hpp"
#include "hal/shader_dump.hpp"

namespace pumice::hal::opencl {
namespace {

constexpr cl_uint kMaxSubgroupSize = 0x2033;  // CL_KERNEL_MAX_SUB_GROUP_SIZE_FOR_NDRANGE_KHR

// Without warnings, which some drivers print to the process's standard error.
std::string build_options(const OpenClKernel& source, int version) {
  if (!source.needs_opencl_2 || version < 2) return "-cl-std=CL1.2 -w";
  return fmt::format("-cl-std=CL{}.0 -cl-uniform-work-group-size -w", version);
}

}  // namespace

Program::Program(std::shared_ptr<Context> context, std::string name, const OpenClKernel& source,
                 const std::optional<std::vector<std::byte>>& binary)
    : context_(std::move(context)), name_(std::move(name)), writes_(source.writes), threads_(source.threads) {
  const Api& api = context_->api();
  const int most_bindings = context_->target().max_bindings;
  if (std::ssize(writes_) > most_bindings) reject(fmt::format("it binds over {} buffers", most_bindings));
  dump_shader_if_asked(source.text, "cl");

  const char* text = source.text.c_str();
  cl_device_id device = context_->device();
  cl_int result = CL_SUCCESS;
  if (binary && !binary->empty()) {
    const auto* bytes = reinterpret_cast<const unsigned char*>(binary->data());
    const size_t size = binary->size();
    handle_ = {api.load_program(context_->handle(), 1, &device, &size, &bytes, nullptr, &result),
               {api.release_program}};
  } else {
    handle_ = {api.create_program(context_->handle(), 1, &text, nullptr, &result), {api.release_program}};
  }
  check_build(result);
  const std::string options = build_options(source, context_->physical().version);
  check_build(api.build_program(handle_.get(), 1, &device, options.c_str(), nullptr, nullptr));
  check_sizes(source);
  if (binary && binary->empty()) binary_ = read_binary();
}

// A kernel that needs many registers may get smaller workgroups and subgroups than the device has.
void Program::check_sizes(const OpenClKernel& source) const {
  const Owned<cl_kernel> kernel = create_kernel();
  size_t most_threads = 0;
  check_build(context_->api().get_group_info(kernel.get(), context_->device(), CL_KERNEL_WORK_GROUP_SIZE,
                                             sizeof most_threads, &most_threads, nullptr));
  if (most_threads < threads_)
    reject(fmt::format("it needs workgroups of {} threads, and gets {}", threads_, most_threads));

  const Target& target = context_->target();
  const GetSubgroupInfo get_subgroup_info = context_->physical().get_subgroup_info;
  if (!source.uses_subgroups || target.shuffle_dialect != OpenClDialect::kKhronos || get_subgroup_info == nullptr)
    return;
  const std::array<size_t, 3> workgroup = {threads_, 1, 1};
  size_t lanes = 0;
  check_build(get_subgroup_info(kernel.get(), context_->device(), kMaxSubgroupSize, sizeof workgroup, workgroup.data(),
                                sizeof lanes, &lanes, nullptr));
  if (lanes == 0 || lanes % target.subgroup_size != 0)
    reject(fmt::format("it needs subgroups of {} threads, and gets {}", target.subgroup_size, lanes));
}

std::vector<std::byte> Program::read_binary() const {
  const Api& api = context_->api();
  size_t size = 0;
  if (api.get_program_info(handle_.get(), CL_PROGRAM_BINARY_SIZES, sizeof size, &size, nullptr) != CL_SUCCESS)
    return {};
  std::vector<std::byte> binary(size);
  std::array places = {binary.data()};  // one for each device
  if (api.get_program_info(handle_.get(), CL_PROGRAM_BINARIES, sizeof places, places.data(), nullptr) != CL_SUCCESS)
    return {};
  return binary;
}

const Program& Program::of(const Dispatch& dispatch, const Context& context) {
  const auto* program = dynamic_cast<const Program*>(dispatch.program.get());
  if (program == nullptr || program->context_.get() != &context) {
    internal_error("a program is used on a device other than its own");
  }
  return *program;
}

// Ranges are passed as offsets, since sub-buffers that overlap have no defined view of each other's writes.
void Program::set_arguments(cl_kernel kernel, const Dispatch& dispatch) const {
  check_limits(dispatch, name_, writes_.size(), context_->target());
  cl_uint argument = 0;
  for (const BufferRange& binding : dispatch.bindings) {
    cl_mem buffer = Buffer::of(binding, *context_).block().handle();
    const cl_ulong offset = binding.offset;
    check_build(context_->api().set_argument(kernel, argument++, sizeof(cl_mem), &buffer));
    check_build(context_->api().set_argument(kernel, argument++, sizeof offset, &offset));
  }
}

Owned<cl_kernel> Program::create_kernel() const {
  cl_int result = CL_SUCCESS;
  cl_kernel kernel = context_->api().create_kernel(handle_.get(), "run", &result);
  check_build(result);
  return {kernel, {context_->api().release_kernel}};
}

std::string Program::build_log() const {
  const auto query = [&](size_t capacity, char* letters, size_t* size) {
    context_->api().get_build_info(handle_.get(), context_->device(), CL_PROGRAM_BUILD_LOG, capacity, letters, size);
  };
  size_t size = 0;
  query(0, nullptr, &size);
  std::string log(size, '\0');
  query(size, log.data(), nullptr);
  log.erase(std::ranges::find(log, '\0'), log.end());
  return log;
}

void Program::check_build(cl_int result) const {
  if (result == CL_SUCCESS) return;
  if (is_out_of_memory(result)) context_->check(result, fmt::format("build kernel {:?}", name_));
  reject(handle_ ? fmt::format("{}\n{}", describe(result), build_log()) : describe(result));
}

void Program::reject(const std::string& reason) const {
  fail<UnsupportedError>("{} ({}) rejected kernel {:?}: {}", context_->info().uri, context_->info().name, name_,
                         reason);
}

}  // namespace pumice::hal::opencl

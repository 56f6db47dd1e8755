// An open OpenCL device with its command queues, which everything made from it shares, and its health.
#include "hal/opencl/context.hpp"

#include <array>
#include <utility>

#include "base/check.hpp"

namespace pumice::hal::opencl {

using Reason = DeviceError::Reason;

Context::Context(PhysicalDevice physical)
    : physical_(std::move(physical)),
      handle_(create_context()),
      main_queue_(create_queue(0)),
      side_queue_(create_queue(CL_QUEUE_PROFILING_ENABLE)),
      exit_drain_([finish = api().finish, queues = std::array{main_queue(), side_queue()}] {
        for (cl_command_queue queue : queues) finish(queue);
      }) {}

Owned<cl_context> Context::create_context() const {
  const std::array<cl_context_properties, 3> properties = {
      CL_CONTEXT_PLATFORM, reinterpret_cast<cl_context_properties>(physical_.platform), 0};
  cl_int result = CL_SUCCESS;
  cl_context context = api().create_context(properties.data(), 1, &physical_.handle, nullptr, nullptr, &result);
  check_opening(result);
  return {context, {api().release_context}};
}

Owned<cl_command_queue> Context::create_queue(cl_command_queue_properties properties) const {
  cl_int result = CL_SUCCESS;
  cl_command_queue queue = api().create_queue(handle(), device(), properties, &result);
  check_opening(result);
  return {queue, {api().release_queue}};
}

void Context::check_opening(cl_int result) const {
  if (result == CL_SUCCESS) return;
  throw DeviceError(is_out_of_memory(result) ? Reason::kOutOfMemory : Reason::kMissing,
                    fmt::format("{} ({}) did not open ({})", info().uri, info().name, describe(result)));
}

void Context::require_not_lost() const {
  if (!is_lost()) return;
  throw DeviceError(Reason::kLost,
                    fmt::format("{} ({}) was lost ({}), and its models and arrays with it; get the device again and "
                                "reload them",
                                info().uri, info().name, describe(loss_)));
}

void Context::note(cl_int result) {
  cl_int healthy = CL_SUCCESS;
  if (result != CL_SUCCESS) loss_.compare_exchange_strong(healthy, result);
}

void Context::drain() {
  note(api().finish(main_queue()));
  note(api().finish(side_queue()));
}

void Context::check(cl_int result, std::string_view action) {
  if (result == CL_SUCCESS) return;
  if (!is_out_of_memory(result)) note(result);
  // What is already queued may use memory that the caller is about to release. Besides, NVIDIA reports a kernel's
  // fault as CL_OUT_OF_RESOURCES, and only a queue that still finishes tells the two apart.
  drain();
  require_not_lost();
  fail_out_of_memory(fmt::format("could not {} ({})", action, describe(result)));
}

void Context::fail_out_of_memory(std::string_view details) const {
  throw DeviceError(Reason::kOutOfMemory,
                    fmt::format("{} ({}) is out of memory: {}", info().uri, info().name, details));
}

std::string describe(cl_int result) {
  switch (result) {
    case CL_DEVICE_NOT_AVAILABLE:
      return "CL_DEVICE_NOT_AVAILABLE";
    case CL_MEM_OBJECT_ALLOCATION_FAILURE:
      return "CL_MEM_OBJECT_ALLOCATION_FAILURE";
    case CL_OUT_OF_RESOURCES:
      return "CL_OUT_OF_RESOURCES";
    case CL_OUT_OF_HOST_MEMORY:
      return "CL_OUT_OF_HOST_MEMORY";
    case CL_BUILD_PROGRAM_FAILURE:
      return "CL_BUILD_PROGRAM_FAILURE";
    case CL_MAP_FAILURE:
      return "CL_MAP_FAILURE";
    case CL_EXEC_STATUS_ERROR_FOR_EVENTS_IN_WAIT_LIST:
      return "CL_EXEC_STATUS_ERROR_FOR_EVENTS_IN_WAIT_LIST";
    case CL_INVALID_COMMAND_QUEUE:
      return "CL_INVALID_COMMAND_QUEUE";
    default:
      return fmt::format("OpenCL error {}", result);
  }
}

bool is_out_of_memory(cl_int result) {
  return result == CL_MEM_OBJECT_ALLOCATION_FAILURE || result == CL_OUT_OF_RESOURCES ||
         result == CL_OUT_OF_HOST_MEMORY || result == CL_MAP_FAILURE || result == CL_INVALID_BUFFER_SIZE;
}

}  // namespace pumice::hal::opencl

// An open OpenCL device with its command queues, which everything made from it shares, and its health.
//
// Code in this folder passes the process gate in `Device`'s and `Fence`'s methods and in destructors. All else
// assumes that its caller has.
#pragma once

#include <atomic>
#include <string>
#include <string_view>

#include "hal/opencl/platforms.hpp"

namespace pumice::hal::opencl {

class Context {
 public:
  explicit Context(PhysicalDevice physical);
  Context(const Context&) = delete;
  Context& operator=(const Context&) = delete;

  const PhysicalDevice& physical() const { return physical_; }
  const Api& api() const { return physical_.api; }
  const DeviceInfo& info() const { return physical_.info; }
  const Target& target() const { return physical_.target; }
  cl_device_id device() const { return physical_.handle; }
  cl_context handle() const { return handle_.get(); }

  /// Both run their commands in order. The second is for those that should not wait behind submitted work, and is
  /// timed.
  cl_command_queue main_queue() const { return main_queue_.get(); }
  cl_command_queue side_queue() const { return side_queue_.get(); }

  bool is_lost() const { return loss_ != CL_SUCCESS; }
  void require_not_lost() const;

  /// Takes any failure to mean that the device is lost, as that of work which has started does.
  void note(cl_int result);
  /// Waits for both queues, and notes how that went.
  void drain();
  /// If `result` is a failure, drains the queues and throws DeviceError. `action` completes "could not ...".
  void check(cl_int result, std::string_view action);
  [[noreturn]] void fail_out_of_memory(std::string_view details) const;

 private:
  Owned<cl_context> create_context() const;
  Owned<cl_command_queue> create_queue(cl_command_queue_properties properties) const;
  void check_opening(cl_int result) const;

  PhysicalDevice physical_;
  Owned<cl_context> handle_;
  Owned<cl_command_queue> main_queue_;
  Owned<cl_command_queue> side_queue_;
  ExitDrain exit_drain_;
  std::atomic<cl_int> loss_ = CL_SUCCESS;
};

std::string describe(cl_int result);

/// Whether the call may have failed only for want of some resource.
bool is_out_of_memory(cl_int result);

}  // namespace pumice::hal::opencl

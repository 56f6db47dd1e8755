// Programs, built from OpenCL C.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "hal/hal.hpp"
#include "hal/opencl/context.hpp"

namespace pumice::hal::opencl {

class Program final : public hal::Program {
 public:
  /// Throws UnsupportedError if the driver rejects the code, or cannot run it in workgroups and subgroups of its sizes.
  Program(std::shared_ptr<Context> context, std::string name, const OpenClKernel& source,
          const std::optional<std::vector<std::byte>>& binary);

  static const Program& of(const Dispatch& dispatch, const Context& context);

  std::vector<std::byte> take_binary() override { return std::move(binary_); }

  size_t threads() const { return threads_; }
  bool writes(size_t binding) const { return writes_[binding]; }

  /// A kernel object holds arguments, so each dispatch has its own.
  Owned<cl_kernel> create_kernel() const;
  /// The dispatch must name its buffers directly.
  void set_arguments(cl_kernel kernel, const Dispatch& dispatch) const;

 private:
  void check_sizes(const OpenClKernel& source) const;
  std::vector<std::byte> read_binary() const;
  std::string build_log() const;
  void check_build(cl_int result) const;
  [[noreturn]] void reject(const std::string& reason) const;

  std::shared_ptr<Context> context_;
  std::string name_;
  std::vector<bool> writes_;
  size_t threads_;
  Owned<cl_program> handle_;
  std::vector<std::byte> binary_;
};

}  // namespace pumice::hal::opencl

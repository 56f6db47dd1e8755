// Gathers the times of launches into a profile.
#pragma once

#include <map>
#include <span>
#include <string>
#include <tuple>

#include "compile/kernel_set.hpp"
#include "pumice/profile.hpp"

namespace pumice::execute {

class Profiler {
 public:
  /// `types` has the source model's operators, by node name.
  Profiler(DeviceInfo device, std::map<std::string, std::string> types)
      : types_(std::move(types)), profile_{std::move(device)} {}

  void begin_run();
  /// Notes one call of a step, with the seconds that each of its launches took.
  void add(const plan::Plan& plan, const plan::Step& step, const compile::BuiltKernel& kernel,
           std::span<const int64_t> symbols, std::span<const double> seconds);
  /// Forgets all runs so far.
  void clear();
  Profile finish() &&;

 private:
  std::map<std::string, std::string> types_;
  // A script may drop a kernel and make another at its address, so the name and the launches count too.
  std::map<std::tuple<const compile::BuiltKernel*, std::string, size_t>, size_t> places_;
  Profile profile_;  // with sums in place of averages
};

}  // namespace pumice::execute

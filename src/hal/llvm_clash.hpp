// Finds the drivers that another driver's LLVM has broken.
//
// Two drivers may bring different versions of LLVM. The dynamic linker can then bind the second to variables of the
// first, and the second crashes when it compiles. Software devices are the ones that compile with a shared LLVM.
#pragma once

#include "base/shared_library.hpp"
#include "pumice/device.hpp"
#include "pumice/errors.hpp"

namespace pumice::hal {

class LlvmClash {
 public:
  /// Runs `load`, which loads a driver, and notes whether that has caused a clash.
  auto watch(const auto& load) {
    const int before = count();
    auto devices = load();
    has_clashed_ = count() > before;
    return devices;
  }

  /// Throws DeviceError if the device would crash.
  void check(const DeviceInfo& device) const {
    if (!has_clashed_ || device.type != "software") return;
    throw DeviceError(DeviceError::Reason::kMissing,
                      device.uri +
                          " cannot be used, because its LLVM clashes with another that this process loaded first; "
                          "ask for this device, by its URI, before any other");
  }

 private:
  // The file is libLLVM.so.19 or libLLVM-15.so, and its namespace is mangled as 4llvm.
  static int count() { return count_misbound_libraries({"/libLLVM.", "/libLLVM-"}, "4llvm"); }

  bool has_clashed_ = false;
};

}  // namespace pumice::hal

// How the library looks behind the handles of its public interface.
#pragma once

namespace pumice {

/// A friend of Device, Array and Model, each of which is one shared pointer.
struct Internals {
  template <typename Handle>
  static const auto& of(const Handle& handle) {
    return handle.impl_;
  }
};

}  // namespace pumice

// The exceptions that Pumice throws.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>

#include "pumice/export.hpp"

namespace pumice {

/// The base of every error. Thrown as itself only for a fault in Pumice, a cancelled call, or an unwritable file.
class PUMICE_API Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// The model cannot be read, or is not valid.
class PUMICE_API ModelError : public Error {
 public:
  using Error::Error;
};

/// An argument of a call is wrong: its name, type, shape or value.
class PUMICE_API InputError : public Error {
 public:
  using Error::Error;
};

/// The model is valid, but needs something that Pumice or the device does not have.
class PUMICE_API UnsupportedError : public Error {
 public:
  using Error::Error;
};

/// The device is missing, out of memory or lost.
class PUMICE_API DeviceError : public Error {
 public:
  enum class Reason : uint8_t { kMissing, kOutOfMemory, kLost };

  DeviceError(Reason reason, const std::string& message) : Error(message), reason_(reason) {}
  Reason reason() const { return reason_; }

 private:
  Reason reason_;
};

}  // namespace pumice

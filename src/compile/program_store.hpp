// Building programs with the help of the binaries that earlier processes left on disk.
#pragma once

#include <atomic>
#include <memory>

#include "compile/disk_cache.hpp"
#include "hal/hal.hpp"

namespace pumice::compile {

/// Of a program for a GPU.
ContentHash hash_of_code(const ProgramSource& source);

/// Safe to use from several threads.
class ProgramStore {
 public:
  explicit ProgramStore(hal::Device& device)
      : device_(device), binaries_(DiskCache::Shelf::kPipelines, device.info()) {}

  /// As the device's own `build`.
  std::shared_ptr<hal::Program> build(ProgramSource source);
  /// Keeps the cache within its bounds. Call it after a batch of builds.
  void trim();

 private:
  hal::Device& device_;
  DiskCache binaries_;
  std::atomic<bool> has_grown_ = false;
};

}  // namespace pumice::compile

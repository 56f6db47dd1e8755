// What all compilations of one model share: the device, its back end, and the programs and weights already on it.
#include "compile/compiler.hpp"

#include "base/log.hpp"
#include "base/parallel.hpp"
#include "base/timed_phase.hpp"
#include "cpu/backend.hpp"
#include "gpu/backend.hpp"
#include "pumice/errors.hpp"

namespace pumice::compile {
namespace {

std::unique_ptr<plan::Backend> create_backend(hal::Device& device) {
  return device.target().kind == Target::Kind::kCpu ? cpu::create_backend(device.target())
                                                    : gpu::create_backend(device);
}

}  // namespace

Compiler::Compiler(Device device, std::optional<TuneOptions> tuning, SourceFiles files)
    : device_(std::move(device)),
      files_(std::move(files)),
      backend_(create_backend(hal())),
      tuner_(hal(), *backend_, std::move(tuning)),
      programs_(hal()),
      weights_(hal()) {}

std::vector<std::shared_ptr<hal::Program>> Compiler::build(std::span<const ProgramSource* const> sources) {
  std::vector<std::shared_ptr<hal::Program>> programs(sources.size());
  std::map<ContentHash, std::vector<size_t>> users;
  for (size_t i = 0; i < sources.size(); ++i) {
    if (!std::holds_alternative<HostKernel>(sources[i]->code)) {
      users[hash_of_code(*sources[i])].push_back(i);
    } else {
      programs[i] = hal().build(*sources[i]);
      const std::scoped_lock lock(mutex_);
      host_kernels_.insert(sources[i]->name);
    }
  }

  std::vector<ContentHash> missing;
  {
    const std::scoped_lock lock(mutex_);
    for (const auto& [hash, indices] : users) {
      if (!shaders_.contains(hash)) missing.push_back(hash);
    }
  }
  const TimedPhase phase("building pipelines");
  run_in_parallel(missing.size(), [&](size_t i) {
    std::shared_ptr<hal::Program> program;
    try {
      program = programs_.build(*sources[users.at(missing[i]).front()]);
    } catch (const UnsupportedError& error) {
      log_message(LogLevel::kWarning, error.what());
    }
    const std::scoped_lock lock(mutex_);
    shaders_.emplace(missing[i], std::move(program));
  });
  programs_.trim();

  const std::scoped_lock lock(mutex_);
  for (const auto& [hash, indices] : users) {
    for (const size_t i : indices) programs[i] = shaders_.at(hash);
  }
  return programs;
}

uint64_t Compiler::programs_built() const {
  const std::scoped_lock lock(mutex_);
  return shaders_.size() + host_kernels_.size();
}

}  // namespace pumice::compile

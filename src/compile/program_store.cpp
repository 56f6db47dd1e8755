// Building programs with the help of the binaries that earlier processes left on disk.
#include "compile/program_store.hpp"

#include <fmt/format.h>

#include "base/log.hpp"
#include "pumice/errors.hpp"

namespace pumice::compile {

ContentHash hash_of_code(const ProgramSource& source) {
  if (const auto* shader = std::get_if<SpirvKernel>(&source.code))
    return hash_of(std::as_bytes(std::span(shader->words)));
  return hash_of(std::as_bytes(std::span(std::get<OpenClKernel>(source.code).text)));
}

std::shared_ptr<hal::Program> ProgramStore::build(ProgramSource source) {
  if (!binaries_.is_on()) return device_.build(std::move(source));
  const ContentHash key = hash_of_code(source);
  if (std::vector<std::byte> binary = binaries_.find(key); !binary.empty()) {
    try {
      std::shared_ptr<hal::Program> program = device_.build({source.name, source.code, std::move(binary)});
      log_message(LogLevel::kDebug, fmt::format("kernel {:?} came from the disk cache", source.name));
      return program;
    } catch (const UnsupportedError& error) {
      log_message(LogLevel::kDebug, fmt::format("a cached binary is replaced: {}", error.what()));
    }
  }
  source.binary.emplace();
  std::shared_ptr<hal::Program> program = device_.build(std::move(source));
  binaries_.store(key, program->take_binary());
  has_grown_ = true;
  return program;
}

void ProgramStore::trim() {
  if (has_grown_.exchange(false)) binaries_.trim();
}

}  // namespace pumice::compile

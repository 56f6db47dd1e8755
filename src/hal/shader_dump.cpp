// Saving generated GPU code for inspection.
#include "hal/shader_dump.hpp"

#include <filesystem>
#include <fstream>

#include "base/check.hpp"
#include "base/files.hpp"
#include "base/system.hpp"
#include "hal/options.hpp"

namespace pumice::hal {

void dump_shader_if_asked(std::string_view code, std::string_view extension) {
  const std::filesystem::path folder = os::to_path(os::environment_variable("PUMICE_DUMP_SHADERS"));
  if (folder.empty()) return;
  const std::filesystem::path path = folder / fmt::format("{:016x}.{}", std::hash<std::string_view>()(code), extension);
  std::error_code ignored;  // the write below fails then too
  std::filesystem::create_directories(folder, ignored);
  std::ofstream file(path, std::ios::binary);
  file << code << std::flush;
  require<Error>(file.good(), "cannot write {:?}, which PUMICE_DUMP_SHADERS asks for", os::to_text(path));
}

}  // namespace pumice::hal

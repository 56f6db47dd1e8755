// The rule for what a command may write.
#include "cli/outputs.hpp"

#include <set>
#include <string_view>

#include "base/check.hpp"
#include "base/files.hpp"
#include "cli/inputs.hpp"
#include "cli/tensor_files.hpp"
#include "diagnostics/dumps.hpp"

namespace pumice::cli {
namespace {

namespace fs = std::filesystem;

struct Source {
  fs::path path;
  std::string_view role;
};

std::vector<Source> files_read(const Model& model, const Arguments& arguments) {
  std::vector<Source> files;
  for (const fs::path& path : diagnostics::files_of(model))
    files.push_back({path, files.empty() ? "is the model itself" : "holds the model's weights"});
  const auto add_tensors = [&](const fs::path& file, std::string_view role) {
    for (const fs::path& path : files_behind(file)) files.push_back({path, role});
  };
  if (!arguments.weights_file.empty()) add_tensors(arguments.weights_file, "holds the model's weights");
  for (const std::string& file : input_files(model, arguments)) add_tensors(file, "holds an input");
  return files;
}

}  // namespace

void require_writable(const std::vector<fs::path>& outputs, const Model& model, const Arguments& arguments) {
  const std::vector<Source> sources = files_read(model, arguments);
  std::set<fs::path> taken;
  for (const fs::path& output : outputs) {
    std::error_code absent;
    // A pipe or a terminal loses nothing by being written to.
    if (output.empty() || fs::is_other(output, absent)) continue;
    for (const auto& [path, role] : sources) {
      require<InputError>(!fs::equivalent(os::openable(output), os::openable(path), absent),
                          "{:?} {}; name another file to write to", output.string(), role);
    }
    try {
      require<InputError>(taken.insert(os::resolve(output)).second, "{:?} is named for two outputs", output.string());
    } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch): writing to it will say what is wrong
    }
  }
}

}  // namespace pumice::cli

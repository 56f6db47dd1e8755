// The rule for what a command may write.
#pragma once

#include <filesystem>
#include <vector>

#include "cli/commands.hpp"

namespace pumice::cli {

/// Throws InputError if an output is, by any name, a file that the command reads or another of the outputs. Empty
/// paths stand for options that were not given.
void require_writable(const std::vector<std::filesystem::path>& outputs, const Model& model,
                      const Arguments& arguments);

}  // namespace pumice::cli

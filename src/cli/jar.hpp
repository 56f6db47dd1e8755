// A model inside a jar, together with all that runs it.
#pragma once

#include <filesystem>
#include <string>

#include "pumice/model.hpp"

namespace pumice::cli {

/// Java loads the model by `name`, or if that is empty, by the name of `output` without its extension. The classes and
/// the libraries are those in `runtime`, a jar of Pumice, or if that is empty, those that are installed with this
/// command.
void write_jar(const Model& model, const std::filesystem::path& output, std::string name,
               const std::filesystem::path& runtime);

}  // namespace pumice::cli

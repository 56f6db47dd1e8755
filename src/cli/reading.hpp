// Reading a file that holds an input.
#pragma once

#include <filesystem>
#include <memory>
#include <system_error>

#include "base/check.hpp"
#include "base/mapped_file.hpp"
#include "graph/source_files.hpp"

namespace pumice::cli {

/// Gives what `decode` makes of the file's bytes. Throws InputError, which names the file, also if that changes
/// meanwhile.
auto read_file(const std::filesystem::path& path, const auto& decode) {
  try {
    const auto file = std::make_shared<const MappedFile>(path);
    SourceFiles files;
    files.add(path, file);
    return files.while_unchanged([&] { return decode(file->bytes()); });
  } catch (const ModelError& error) {
    fail<InputError>("cannot read {:?}: {}", path.string(), error.what());
  } catch (const std::system_error& error) {
    fail<InputError>("cannot read {:?}: {}", path.string(), error.code().message());
  } catch (const InputError& error) {
    fail<InputError>("cannot read {:?}: {}", path.string(), error.what());
  }
}

}  // namespace pumice::cli

// Tensors in .npy, .npz and .pb files.
#include "cli/tensor_files.hpp"

#include <algorithm>
#include <cctype>
#include <map>
#include <nlohmann/json.hpp>
#include <set>

#include "base/check.hpp"
#include "base/replace_file.hpp"
#include "cli/reading.hpp"
#include "cli/zip.hpp"
#include "formats/onnx/decode.hpp"
#include "formats/tensors/bytes.hpp"
#include "formats/tensors/npy.hpp"

namespace pumice::cli {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kMemberSuffix = ".npy";

std::vector<formats::Tensor> decode_npz(std::span<const std::byte> bytes) {
  std::vector<formats::Tensor> tensors;
  std::set<std::string> names;
  for (const ZipMember& member : decode_zip(bytes)) {
    try {
      tensors.push_back(formats::decode_npy(member.bytes));
    } catch (const InputError& error) {
      fail<InputError>("{:?} in it: {}", member.name, error.what());
    }
    const size_t suffix = member.name.ends_with(kMemberSuffix) ? kMemberSuffix.size() : 0;
    tensors.back().name = member.name.substr(0, member.name.size() - suffix);
    require<InputError>(names.insert(tensors.back().name).second, "it has two arrays named {:?}", tensors.back().name);
  }
  return tensors;
}

struct Contents {
  std::vector<formats::Tensor> tensors;
  std::vector<fs::path> files;
};

Contents read_pb(const fs::path& path) {
  formats::Storage storage(path);
  formats::Tensor tensor;
  const SourceFiles files = storage.read([&] {
    const auto [name, value] = onnx::decode_tensor(storage);
    tensor = {name, value.dtype(), value.shape(), {value.bytes().begin(), value.bytes().end()}};
  });
  return {{std::move(tensor)}, files.paths()};
}

bool is_utf8(const std::string& text) try {
  return !nlohmann::json(text).dump().empty();
} catch (const nlohmann::json::type_error&) {
  return false;
}

// On any system. TensorFlow's "x:0" and "dense/bias" are harmless, and stay as they are.
bool is_safe_path(const std::string& name) {
  const auto is_special = [](unsigned char character) { return character < ' ' || character == '\\'; };
  const bool has_root = name.starts_with('/') || name.find(":/") == 1;
  return !has_root && ('/' + name).find("/../") == std::string::npos && std::ranges::none_of(name, is_special);
}

std::vector<std::byte> encode_npz(const std::vector<formats::Tensor>& tensors) {
  std::vector<ZipMember> members;
  std::map<std::string, const formats::Tensor*> stored;
  for (const formats::Tensor& tensor : tensors) {
    const auto [entry, is_new] = stored.try_emplace(archive_name(tensor.name), &tensor);
    require<InputError>(entry->second->name == tensor.name, "{:?} and {:?} would have the same name in a .npz file",
                        entry->second->name, tensor.name);
    // A model may list one output twice.
    if (is_new)
      members.push_back({.name = entry->first + std::string(kMemberSuffix), .bytes = formats::encode_npy(tensor)});
  }
  return encode_zip(members);
}

Contents read_contents(const fs::path& path) {
  return read_file(path, [&](std::span<const std::byte> bytes) -> Contents {
    if (is_zip(bytes)) return {decode_npz(bytes), {path}};
    if (formats::is_npy(bytes)) return {{formats::decode_npy(bytes)}, {path}};
    require<InputError>(path.extension() == ".pb",
                        "it is neither a .npy nor a .npz file, is not named .pb, and is no image or sound for --input");
    return read_pb(path);
  });
}

}  // namespace

std::vector<formats::Tensor> read_tensors(const fs::path& path) { return read_contents(path).tensors; }

std::vector<fs::path> files_behind(const fs::path& path) {
  return path.extension() == ".pb" ? read_contents(path).files : std::vector{path};
}

std::string archive_name(const std::string& name) {
  if (is_safe_path(name) && is_utf8(name)) return name;
  std::string encoded;
  for (const unsigned char byte : name) {
    const bool is_plain = (byte < 0x80 && std::isalnum(byte) != 0) || byte == '_' || byte == '-' || byte == '.';
    encoded += is_plain ? std::string(1, static_cast<char>(byte)) : fmt::format("%{:02X}", byte);
  }
  return encoded;
}

void write_tensors(const fs::path& path, const std::vector<formats::Tensor>& tensors) {
  const bool is_single = path.extension() == ".npy";
  require<InputError>(!is_single || tensors.size() == 1, "{:?} can hold one array, but there are {}; name a .npz file",
                      path.string(), tensors.size());
  replace_file(path, formats::as_text(is_single ? formats::encode_npy(tensors[0]) : encode_npz(tensors)));
}

}  // namespace pumice::cli

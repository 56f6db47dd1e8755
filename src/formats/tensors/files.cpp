// Tensors in .npy, .npz and .pb files.
#include "formats/tensors/files.hpp"

#include <system_error>

#include "base/check.hpp"
#include "base/mapped_file.hpp"
#include "base/replace_file.hpp"
#include "formats/onnx/decode.hpp"
#include "formats/tensors/bytes.hpp"
#include "formats/tensors/npy.hpp"
#include "formats/tensors/zip.hpp"

namespace pumice::formats {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kMemberSuffix = ".npy";

std::vector<Tensor> decode_npz(std::span<const std::byte> bytes) {
  std::vector<Tensor> tensors;
  for (const ZipMember& member : decode_zip(bytes)) {
    try {
      tensors.push_back(decode_npy(member.bytes));
    } catch (const InputError& error) {
      fail<InputError>("{:?} in it: {}", member.name, error.what());
    }
    const size_t suffix = member.name.ends_with(kMemberSuffix) ? kMemberSuffix.size() : 0;
    tensors.back().name = member.name.substr(0, member.name.size() - suffix);
  }
  return tensors;
}

Tensor read_pb(const fs::path& path) try {
  onnx::Storage storage(path);
  const auto [name, value] = onnx::decode_tensor(storage);
  return {name, value.dtype(), value.shape(), {value.bytes().begin(), value.bytes().end()}};
} catch (const ModelError& error) {
  throw InputError(error.what());
}

std::vector<std::byte> encode_npz(const std::vector<Tensor>& tensors) {
  std::vector<ZipMember> members;
  for (const Tensor& tensor : tensors) {
    members.push_back({.name = tensor.name + std::string(kMemberSuffix), .bytes = encode_npy(tensor)});
  }
  return encode_zip(members);
}

}  // namespace

std::vector<Tensor> read_tensors(const fs::path& path) {
  try {
    const MappedFile file(path);
    if (is_zip(file.bytes())) return decode_npz(file.bytes());
    if (is_npy(file.bytes())) return {decode_npy(file.bytes())};
    require<InputError>(path.extension() == ".pb", "it is neither a .npy nor a .npz file, and is not named .pb");
    return {read_pb(path)};
  } catch (const std::system_error& error) {
    fail<InputError>("cannot read {:?}: {}", path.string(), error.code().message());
  } catch (const InputError& error) {
    fail<InputError>("cannot read {:?}: {}", path.string(), error.what());
  }
}

void write_tensors(const fs::path& path, const std::vector<Tensor>& tensors) {
  const bool is_single = path.extension() == ".npy";
  require<InputError>(!is_single || tensors.size() == 1, "{:?} can hold one array, but there are {}; name a .npz file",
                      path.string(), tensors.size());
  replace_file(path, as_text(is_single ? encode_npy(tensors[0]) : encode_npz(tensors)));
}

}  // namespace pumice::formats

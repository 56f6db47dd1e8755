// NumPy's .npy format: a signature, a version, a Python dictionary as text, and the elements.
#include "formats/tensors/npy.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cstring>
#include <string_view>

#include "base/canonical.hpp"
#include "base/check.hpp"
#include "base/integers.hpp"
#include "base/small_types.hpp"
#include "formats/tensors/bytes.hpp"

namespace pumice::formats {
namespace {

constexpr std::string_view kSignature = "\x93NUMPY";
constexpr size_t kDataAlignment = 64;

struct TypeCode {
  DType dtype;
  std::string_view code;
};
constexpr std::array<TypeCode, 12> kTypeCodes = {{
    {DType::kBool, "b1"},
    {DType::kI8, "i1"},
    {DType::kI16, "i2"},
    {DType::kI32, "i4"},
    {DType::kI64, "i8"},
    {DType::kU8, "u1"},
    {DType::kU16, "u2"},
    {DType::kU32, "u4"},
    {DType::kU64, "u8"},
    {DType::kF16, "f2"},
    {DType::kF32, "f4"},
    {DType::kF64, "f8"},
}};

std::string_view skip(std::string_view text, std::string_view characters) {
  return text.substr(std::min(text.find_first_not_of(characters), text.size()));
}

/// The header from the value of `key` on.
std::string_view value_of(std::string_view header, std::string_view key) {
  const size_t position = header.find(key);
  require<InputError>(position != std::string_view::npos, "its header has no '{}'", key);
  return skip(header.substr(position + key.size()), "'\": ");
}

DType parse_dtype(std::string_view description) {
  require<InputError>(!description.starts_with('['), "it holds records, not plain numbers");
  description = description.substr(0, description.find_first_of("'\""));
  const std::string_view code = skip(description, "<>|=");
  const auto* const known = std::ranges::find(kTypeCodes, code, &TypeCode::code);
  if (known != kTypeCodes.end()) return known->dtype;
  require<InputError>(!code.starts_with('O'), "it holds pickled Python objects, not plain numbers");
  require<InputError>(!code.starts_with('U') && !code.starts_with('S'), "it holds text, not numbers");
  require<InputError>(!code.starts_with('c'), "it holds complex numbers");
  require<InputError>(code != "V2", "its elements have no type, which is how NumPy saves bf16; save them as float32");
  fail<InputError>("its element type {:?} is not a boolean, an integer or a float of up to 64 bits", description);
}

std::vector<int64_t> parse_shape(std::string_view text) {
  constexpr std::string_view kBetweenSizes = "(, L";  // Python 2 wrote 3L
  std::vector<int64_t> shape;
  for (text = skip(text, kBetweenSizes); !text.starts_with(')'); text = skip(text, kBetweenSizes)) {
    int64_t size = 0;
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), size);
    require<InputError>(error == std::errc() && size >= 0, "its header has no valid shape");
    shape.push_back(size);
    text.remove_prefix(end - text.data());
  }
  return shape;
}

size_t byte_count(const Tensor& tensor) {
  size_t count = size_of(tensor.dtype);
  for (const int64_t size : tensor.shape) {
    require<InputError>(!__builtin_mul_overflow(count, size, &count), "its shape is too large");
  }
  return count;
}

void copy_column_major(std::span<const std::byte> source, Tensor& tensor) {
  const size_t width = size_of(tensor.dtype);
  for (size_t index = 0; index < tensor.size(); ++index) {
    size_t rest = index;
    size_t source_index = 0;
    for (auto size = tensor.shape.rbegin(); size != tensor.shape.rend(); rest /= *size++) {
      source_index = source_index * *size + rest % *size;
    }
    std::memcpy(&tensor.bytes[index * width], &source[source_index * width], width);
  }
}

void swap_byte_order(Tensor& tensor) {
  const auto width = static_cast<ptrdiff_t>(size_of(tensor.dtype));
  for (auto element = tensor.bytes.begin(); element != tensor.bytes.end(); element += width) {
    std::reverse(element, element + width);
  }
}

}  // namespace

bool is_npy(std::span<const std::byte> bytes) { return as_text(bytes).starts_with(kSignature); }

Tensor decode_npy(std::span<const std::byte> bytes) {
  require<InputError>(is_npy(bytes), "it is not in NumPy's format");
  ByteReader reader(bytes, kSignature.size());
  const auto version = reader.read<uint8_t>();
  require<InputError>(version >= 1 && version <= 3, "its format has the unknown version {}", version);
  reader.take(1);
  const std::string_view header =
      as_text(reader.take(version == 1 ? reader.read<uint16_t>() : reader.read<uint32_t>()));
  const std::string_view description = value_of(header, "descr");

  Tensor tensor = {.dtype = parse_dtype(description), .shape = parse_shape(value_of(header, "shape"))};
  const std::span<const std::byte> data = reader.take(byte_count(tensor));
  require<InputError>(reader.rest().empty(), "{} more bytes follow its array; save several arrays with numpy.savez",
                      reader.rest().size());
  tensor.bytes.assign(data.begin(), data.end());
  if (value_of(header, "fortran_order").starts_with("True")) copy_column_major(data, tensor);
  if (description.starts_with('>')) swap_byte_order(tensor);
  copy_canonical(tensor.dtype, tensor.bytes, tensor.bytes.data());
  return tensor;
}

std::vector<std::byte> encode_npy(const Tensor& tensor) {
  if (tensor.dtype == DType::kBF16) return encode_npy(convert(tensor, DType::kF32));
  if (is_small(tensor.dtype)) return encode_npy(convert(tensor, held_type(tensor.dtype)));
  std::string header = fmt::format("{{'descr': '<{}', 'fortran_order': False, 'shape': ({}{})}}",
                                   std::ranges::find(kTypeCodes, tensor.dtype, &TypeCode::dtype)->code,
                                   fmt::join(tensor.shape, ", "), tensor.shape.size() == 1 ? "," : "");
  constexpr size_t kPreamble = kSignature.size() + 4;
  header.resize(round_up(kPreamble + header.size() + 1, kDataAlignment) - kPreamble, ' ');
  header.back() = '\n';
  ByteWriter writer;
  writer.text(kSignature).write<uint8_t>(1).write<uint8_t>(0).write<uint16_t>(header.size()).text(header);
  return writer.append(tensor.bytes).finish();
}

}  // namespace pumice::formats

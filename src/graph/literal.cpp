// Constant tensors in host memory.
#include "graph/literal.hpp"

#include <algorithm>
#include <mutex>
#include <string_view>

#include "base/canonical.hpp"
#include "base/check.hpp"
#include "base/mapped_file.hpp"
#include "graph/quantized.hpp"

namespace pumice {
namespace {

constexpr size_t kMaxComparedBytes = 1024;

template <typename T, typename Convert>
std::vector<std::byte> encode(DType dtype, std::span<const T> values, Convert convert) {
  std::vector<std::byte> bytes(values.size() * size_of(dtype));
  for (size_t i = 0; i < values.size(); ++i) convert(dtype, values[i]).store(&bytes[i * size_of(dtype)]);
  return bytes;
}

Literal owning(DType dtype, std::vector<int64_t> shape, std::vector<std::byte> bytes) {
  const auto owner = std::make_shared<const std::vector<std::byte>>(std::move(bytes));
  return {dtype, std::move(shape), *owner, owner};
}

}  // namespace

struct Literal::Packing {
  Packing(const Literal& bytes, size_t elements) : packed(bytes), count(elements), unpacked(bytes) {}

  Literal packed;
  size_t count;
  std::once_flag once;
  Literal unpacked;
};

Literal::Literal(DType dtype, std::vector<int64_t> shape, std::span<const std::byte> bytes,
                 std::shared_ptr<const void> owner, Backing backing)
    : dtype_(dtype), shape_(std::move(shape)), bytes_(bytes), owner_(std::move(owner)), backing_(backing) {
  if (std::ranges::any_of(shape_, [](int64_t size) { return size < 0; })) {
    fail<ModelError>("the shape {} has a negative size", to_string(shape_));
  }
  const int64_t needed = (element_count(to_shape(shape_)) * static_cast<int64_t>(size_of(dtype))).constant();
  if (static_cast<size_t>(needed) != bytes.size()) {
    fail<ModelError>("{}{} takes {} bytes, but has {}", dtype, to_string(shape_), needed, bytes.size());
  }
  // Small literals are compared and read as sizes at any time, so they must not follow a file.
  const bool leaves_file = backing == Backing::kMappedFile && bytes.size() <= kMaxComparedBytes;
  if (!leaves_file && is_canonical(dtype, bytes)) return;
  const auto copy = std::make_shared<std::vector<std::byte>>(bytes.size());
  copy_canonical(dtype, bytes, copy->data());
  bytes_ = *copy;
  owner_ = copy;
  backing_ = Backing::kMemory;
}

Literal::Literal(DType dtype, std::vector<int64_t> shape, std::vector<std::byte> bytes)
    : Literal(owning(dtype, std::move(shape), std::move(bytes))) {}

Literal::Literal(Scalar scalar)
    : Literal(scalar.dtype(), {},
              encode(scalar.dtype(), std::span<const Scalar>(&scalar, 1), [](DType, Scalar s) { return s; })) {}

Literal Literal::of_integers(DType dtype, std::vector<int64_t> shape, std::span<const int64_t> values) {
  return {dtype, std::move(shape), encode(dtype, values, Scalar::of_integer)};
}

Literal Literal::of_reals(DType dtype, std::vector<int64_t> shape, std::span<const double> values) {
  return {dtype, std::move(shape), encode(dtype, values, Scalar::of_real)};
}

Literal Literal::of_packed(DType dtype, std::vector<int64_t> shape, const Literal& bytes) {
  const int64_t count = element_count(to_shape(shape)).constant();
  Literal literal = bytes.reshaped({packed_bytes(dtype, count)});
  literal.packing_ = std::make_shared<Packing>(bytes, count);
  literal.dtype_ = dtype;
  literal.shape_ = std::move(shape);
  return literal;
}

const Literal* Literal::packed() const { return packing_ ? &packing_->packed : nullptr; }
size_t Literal::size() const { return packing_ ? packing_->count : bytes_.size() / size_of(dtype_); }

std::span<const std::byte> Literal::unpacked() const {
  std::call_once(packing_->once, [&] { packing_->unpacked = QuantizedLiteral{dtype_, shape_, *packed()}.expand(); });
  return packing_->unpacked.bytes();
}

Literal Literal::reshaped(std::vector<int64_t> shape) const {
  if (packing_) return of_packed(dtype_, std::move(shape), *packed());
  return {dtype_, std::move(shape), bytes_, owner_, backing_};
}

std::vector<int64_t> Literal::integers() const {
  std::vector<int64_t> values(size());
  for (size_t i = 0; i < values.size(); ++i) values[i] = (*this)[i].integer();
  return values;
}

std::vector<double> Literal::reals() const {
  std::vector<double> values(size());
  for (size_t i = 0; i < values.size(); ++i) values[i] = (*this)[i].real();
  return values;
}

void Literal::release_pages() const {
  if (backing_ == Backing::kMappedFile) MappedFile::release_pages(bytes_);
}

bool Literal::operator==(const Literal& other) const {
  if (dtype_ != other.dtype_ || shape_ != other.shape_) return false;
  return bytes_.data() == other.bytes_.data() ||
         (bytes_.size() <= kMaxComparedBytes && std::ranges::equal(bytes_, other.bytes_));
}

size_t Literal::hash() const {
  if (bytes_.size() > kMaxComparedBytes) return std::hash<const void*>()(bytes_.data());
  return std::hash<std::string_view>()({reinterpret_cast<const char*>(bytes_.data()), bytes_.size()});
}

}  // namespace pumice

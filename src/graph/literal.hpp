// Constant tensors in host memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "base/dtype.hpp"

namespace pumice {

/// Immutable row-major elements, shared between copies. They may lie in a mapped file, at any alignment.
class Literal {
 public:
  enum class Backing : uint8_t { kMemory, kMappedFile };

  /// Borrows `bytes`, which `owner` keeps alive. Throws ModelError if they do not fit the shape.
  Literal(DType dtype, std::vector<int64_t> shape, std::span<const std::byte> bytes, std::shared_ptr<const void> owner,
          Backing backing = Backing::kMemory);
  Literal(DType dtype, std::vector<int64_t> shape, std::vector<std::byte> bytes);
  explicit Literal(Scalar scalar);

  static Literal of_integers(DType dtype, std::vector<int64_t> shape, std::span<const int64_t> values);
  static Literal of_reals(DType dtype, std::vector<int64_t> shape, std::span<const double> values);

  /// Of a small type, with several elements in each of the `bytes`. They are spread out only if `bytes()` is asked for.
  static Literal of_packed(DType dtype, std::vector<int64_t> shape, const Literal& bytes);

  DType dtype() const { return dtype_; }
  const std::vector<int64_t>& shape() const { return shape_; }
  std::span<const std::byte> bytes() const { return packing_ ? unpacked() : bytes_; }
  /// What `of_packed` was given, or null.
  const Literal* packed() const;
  size_t size() const;
  Scalar operator[](size_t index) const { return Scalar::load(dtype_, &bytes()[index * size_of(dtype_)]); }
  std::vector<int64_t> integers() const;
  std::vector<double> reals() const;

  Literal reshaped(std::vector<int64_t> shape) const;

  /// What keeps the bytes alive, if anything does. While it lives, no other bytes have their address.
  std::weak_ptr<const void> owner() const { return owner_; }

  /// Says that the elements will not be read again soon, so that a mapped file's pages can leave memory.
  void release_pages() const;

  /// Small literals are equal by value. Large ones are equal only to their copies, so that weights stay unread.
  bool operator==(const Literal& other) const;
  size_t hash() const;

 private:
  struct Packing;

  std::span<const std::byte> unpacked() const;

  DType dtype_;
  std::vector<int64_t> shape_;
  std::span<const std::byte> bytes_;
  std::shared_ptr<const void> owner_;
  Backing backing_ = Backing::kMemory;
  std::shared_ptr<Packing> packing_;
};

}  // namespace pumice

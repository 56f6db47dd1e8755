// Buffers: arrays as PJRT sees them, and their ways to and from the host.
#pragma once

#include <optional>
#include <vector>

#include "pjrt/client.hpp"
#include "pumice/array.hpp"

namespace pumice::pjrt {

/// PJRT's name for real numbers of this type, or for complex ones with parts of it.
api::ElementType element_type_of(DType dtype, bool is_complex);

class Buffer {
 public:
  /// An array holds complex numbers with their two parts along a last axis. A token has no array.
  Buffer(Client& client, api::ElementType type, std::optional<Array> array);

  Client& client() const { return client_; }
  api::ElementType type() const { return type_; }
  std::span<const int64_t> shape() const;
  size_t size_bytes() const { return array_ ? array_->size_bytes() : 0; }
  /// Null for a token. The array refuses all use once the buffer is deleted.
  const Array* array() const { return array_ ? &*array_ : nullptr; }

  /// A call deletes the buffers that are donated to it, too.
  void release() const;
  bool is_deleted() const { return array_ && array_->is_donated(); }

 private:
  Client& client_;
  api::ElementType type_;
  std::optional<Array> array_;
};

}  // namespace pumice::pjrt

// The work that waits for the device, and the reads and writes of tensors that add to it.
#pragma once

#include <memory>
#include <span>
#include <unordered_map>
#include <vector>

#include "python/lazy/values.hpp"

namespace pumice::python::lazy {

class Tape {
 public:
  /// What a cell held before a write.
  struct Overwritten {
    std::weak_ptr<Cell> cell;
    ValuePtr value;
    LayoutPtr layout;
  };

  /// Has the work run, if enough of it is waiting.
  /// Before a matmul or a convolution, whose operands are stored anyway, less is enough.
  void make_room(bool is_before_anchor = false) const;
  /// Gives a value for each of the signature's results, or null where it has none.
  std::vector<ValuePtr> record(const SignaturePtr& signature, std::vector<ValuePtr> inputs,
                               std::vector<Number> numbers = {});
  void store(Cell& cell, ValuePtr value, LayoutPtr layout);

  /// A new tensor. With a value, the layout is dense.
  nb::object allocate(const LayoutPtr& layout, ValuePtr value);
  ValuePtr read(nb::handle tensor);
  /// Writes the value if it has the tensor's type and shape, and the tensor fills its storage. Tells whether it did.
  bool try_to_replace(nb::handle tensor, const ValuePtr& value);

  /// The values in cells that have not been computed.
  std::vector<ValuePtr> waiting_values() const;
  /// The cells of those that have `channels`.
  std::vector<std::shared_ptr<Cell>> waiting_images() const;
  size_t waiting_count() const { return waiting_.size(); }
  /// Drops so many of the oldest entries of each list.
  void forget(size_t waiting, size_t overwritten_count);

  // The slow paths, in Python.
  nb::object flush;           ///< ()
  nb::object end_piece;       ///< ()
  nb::object read_slowly;     ///< (tensor) -> Lazy
  nb::object view_signature;  ///< (layout of the cell, shape, strides, offset) -> Signature

  // Since the work was last run, and the limits at which it is run again.
  int64_t calls = 0;
  int64_t bytes = 0;
  int64_t max_calls = 0;
  int64_t max_bytes = 0;
  int64_t piece_calls = 0;
  int64_t calls_ever = 0;

  bool keeps_overwritten = false;  ///< Set while a write may have to be undone.
  std::vector<Overwritten> overwritten;

 private:
  SignaturePtr signature_of_view(const Layout& base, const TensorView& view, int64_t offset);

  std::vector<std::weak_ptr<Cell>> waiting_;
  std::unordered_map<Key, SignaturePtr, KeyHash> views_;
};

/// Appends words that tell layouts apart.
void append_layout(Key& key, const ElementType* type, std::span<const int64_t> shape, std::span<const int64_t> strides);

nb::tuple tuple_of(std::span<const int64_t> numbers);
/// As (dtype, shape, strides).
nb::tuple tuple_of(const Layout& layout);

}  // namespace pumice::python::lazy

// Immutable values, the recorded calls that will compute them, and the cells in which PyTorch's storages hold them.
//
// Everything in this folder is guarded by the GIL. Dropping a value may free a tensor, for which PyTorch may let other
// threads run, so whatever held the value is put in order first.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "pumice/array.hpp"
#include "python/lazy/dlpack.hpp"

namespace pumice::python::lazy {

struct Value;
using ValuePtr = std::shared_ptr<Value>;
using LayoutPtr = std::shared_ptr<const Layout>;
using Number = std::variant<int64_t, double>;

/// Words that identify something, such as the arguments of a call.
using Key = std::vector<int64_t>;
struct KeyHash {
  size_t operator()(const Key& key) const;
};

/// A call without its tensors and numbers.
struct Signature {
  enum class Kind : uint8_t { kOther, kView, kBatchedMatmul, kConvolution };

  nb::object form;  ///< The same without its sizes. Equal forms are one object.
  std::vector<int64_t> sizes;
  std::vector<LayoutPtr> results;  ///< Null for one that the operator leaves out.
  Kind kind = Kind::kOther;
  int64_t result_bytes = 0;
};
using SignaturePtr = std::shared_ptr<const Signature>;

struct Call {
  Call(SignaturePtr signature, std::vector<ValuePtr> inputs, std::vector<Number> numbers);
  /// It frees a chain of calls in a loop, where recursion could overflow the stack.
  ~Call();
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;

  SignaturePtr signature;
  std::vector<ValuePtr> inputs;
  std::vector<Number> numbers;
  uint64_t serial;

  /// Notes of the walk that last came by, which save it a hash table.
  struct Visit {
    uint64_t walk = 0;
    int64_t first_result = 0;
    int64_t references = 0;
    bool survives = false;
  } visit;
};

/// A row-major tensor. It is a result of `call` until that has run, and then `array`, `host` or both.
struct Value : std::enable_shared_from_this<Value> {
  explicit Value(LayoutPtr layout, std::shared_ptr<Call> call = nullptr, int64_t index = 0)
      : layout(std::move(layout)), call(std::move(call)), index(index) {}

  LayoutPtr layout;  ///< Its strides mean nothing here.
  std::shared_ptr<Call> call;
  int64_t index;  ///< Among the call's results.
  std::optional<Array> array;
  nb::object host;                     ///< A contiguous tensor on the CPU, or null.
  std::optional<std::string> failure;  ///< All that it has, if it depends on an index that was out of range.
  bool was_overwritten = false;        ///< An in-place operator has replaced it in its cell.
  /// Those of the convolution that it follows from, if it still has them on its second axis. Otherwise 0.
  int64_t channels = 0;

  struct Visit {
    uint64_t walk = 0;
    int64_t number = 0;
    int64_t references = 0;
    bool is_root = false;
    bool survives = false;
  } visit;
};

/// What a storage holds now: one value, whose elements lie in it as `layout` says. Views share their base's cell.
struct Cell : std::enable_shared_from_this<Cell> {
  explicit Cell(int64_t bytes) : bytes(bytes) {}

  int64_t bytes;
  ValuePtr value;
  LayoutPtr layout;
};

/// A tensor with a storage of its own, which holds the cell.
nb::object tensor_over(std::shared_ptr<Cell> cell, const Layout& layout);

struct Location {
  Cell* cell = nullptr;
  int64_t offset = 0;  ///< In bytes.
};
/// Where an address lies that a tensor or a storage on the device has given. It has no cell if it is not one of those.
Location locate(uint64_t address);
/// Throws Error unless the tensor is on the device.
Location locate(nb::handle tensor, const TensorView& view);

}  // namespace pumice::python::lazy

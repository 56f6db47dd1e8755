// The work that waits for the device, and the reads and writes of tensors that add to it.
#include "python/lazy/tape.hpp"

#include <nanobind/stl/shared_ptr.h>

#include <algorithm>
#include <iterator>
#include <unordered_set>
#include <utility>

#include "pumice/errors.hpp"

namespace pumice::python::lazy {
namespace {

constexpr size_t kMaxViewSignatures = 1 << 14;

void require_sound(const Value& value) {
  if (value.failure) throw InputError(*value.failure);
}

int64_t bytes_spanned(const Layout& layout) {
  if (std::ranges::count(layout.shape, 0) > 0) return 0;
  double last = 0;  // which cannot overflow, and is exact for any storage that can be made
  for (size_t axis = 0; axis < layout.shape.size(); ++axis) {
    if (layout.shape[axis] < 0 || layout.strides[axis] < 0) throw std::runtime_error("a size or a stride is negative");
    last += static_cast<double>(layout.shape[axis] - 1) * static_cast<double>(layout.strides[axis]);
  }
  return static_cast<int64_t>(std::min(last + 1, 0x1p53)) * layout.type->bytes();
}

int64_t channels_of(const Value& result) {
  const std::vector<int64_t>& shape = result.layout->shape;
  if (shape.size() < 3) return 0;
  if (result.call->signature->kind == Signature::Kind::kConvolution) return result.index == 0 ? shape[1] : 0;
  const auto passes_on = [&](const ValuePtr& input) {
    return input->channels == shape[1] && input->layout->shape.size() == shape.size();
  };
  return std::ranges::any_of(result.call->inputs, passes_on) ? shape[1] : 0;
}

}  // namespace

void append_layout(Key& key, const ElementType* type, std::span<const int64_t> shape,
                   std::span<const int64_t> strides) {
  key.push_back(reinterpret_cast<intptr_t>(type));
  key.push_back(std::ssize(shape));
  key.insert(key.end(), shape.begin(), shape.end());
  key.insert(key.end(), strides.begin(), strides.end());
}

nb::tuple tuple_of(std::span<const int64_t> numbers) {
  auto tuple = nb::steal<nb::tuple>(PyTuple_New(std::ssize(numbers)));
  for (Py_ssize_t place = 0; const int64_t number : numbers)
    PyTuple_SetItem(tuple.ptr(), place++, PyLong_FromLongLong(number));
  return tuple;
}

nb::tuple tuple_of(const Layout& layout) {
  return nb::make_tuple(layout.type->dtype, tuple_of(layout.shape), tuple_of(layout.strides));
}

void Tape::make_room(bool is_before_anchor) const {
  if (is_before_anchor && calls >= piece_calls) end_piece();
  if (calls >= max_calls || bytes >= max_bytes) flush();
}

std::vector<ValuePtr> Tape::record(const SignaturePtr& signature, std::vector<ValuePtr> inputs,
                                   std::vector<Number> numbers) {
  for (const ValuePtr& input : inputs) require_sound(*input);
  ++calls;
  ++calls_ever;
  bytes += signature->result_bytes;
  const auto call = std::make_shared<Call>(signature, std::move(inputs), std::move(numbers));
  std::vector<ValuePtr> results;
  results.reserve(signature->results.size());
  for (const LayoutPtr& layout : signature->results) {
    results.push_back(layout ? std::make_shared<Value>(layout, call, std::ssize(results)) : nullptr);
    if (layout) results.back()->channels = channels_of(*results.back());
  }
  return results;
}

void Tape::store(Cell& cell, ValuePtr value, LayoutPtr layout) {
  require_sound(*value);
  if (cell.value) cell.value->was_overwritten = true;
  if (cell.value && keeps_overwritten) overwritten.push_back({cell.weak_from_this(), cell.value, cell.layout});
  if (value->call) waiting_.push_back(cell.weak_from_this());
  cell.layout = std::move(layout);
  cell.value.swap(value);
}

nb::object Tape::allocate(const LayoutPtr& layout, ValuePtr value) {
  auto cell = std::make_shared<Cell>(bytes_spanned(*layout));
  if (value) store(*cell, std::move(value), layout);
  return tensor_over(std::move(cell), *layout);
}

SignaturePtr Tape::signature_of_view(const Layout& base, const TensorView& view, int64_t offset) {
  Key key;
  key.reserve(5 + 2 * (base.shape.size() + view.shape.size()));
  append_layout(key, base.type, base.shape, base.strides);
  append_layout(key, view.type, view.shape, view.strides);
  key.push_back(offset);
  if (const auto known = views_.find(key); known != views_.end()) return known->second;
  auto made =
      nb::cast<SignaturePtr>(view_signature(tuple_of(base), tuple_of(view.shape), tuple_of(view.strides), offset));
  if (views_.size() >= kMaxViewSignatures) std::exchange(views_, {});
  views_.emplace(std::move(key), made);
  return made;
}

ValuePtr Tape::read(nb::handle tensor) {
  const TensorView view = view_of(tensor);
  const auto [cell, offset] = locate(tensor, view);
  ValuePtr value = cell->value;
  const LayoutPtr layout = cell->layout;
  if (value && offset == 0 && layout->describes(view)) return value;
  if (!value || layout->type != view.type || !view.type->native || element_count(view.shape) == 0)
    return nb::cast<ValuePtr>(read_slowly(tensor));
  return record(signature_of_view(*layout, view, offset / view.type->bytes()), {std::move(value)})[0];
}

bool Tape::try_to_replace(nb::handle tensor, const ValuePtr& value) {
  const TensorView view = view_of(tensor);
  if (view.place != TensorView::Place::kDevice || view.type != value->layout->type ||
      !std::ranges::equal(view.shape, value->layout->shape))
    return false;
  Cell& cell = *locate(tensor, view).cell;
  if (element_count(view.shape) * view.type->bytes() != cell.bytes || !is_dense(view.shape, view.strides)) return false;
  LayoutPtr layout = cell.layout;
  if (!layout || !layout->describes(view))
    layout =
        std::make_shared<Layout>(Layout{view.type, value->layout->shape, {view.strides.begin(), view.strides.end()}});
  store(cell, value, std::move(layout));
  return true;
}

std::vector<ValuePtr> Tape::waiting_values() const {
  std::vector<ValuePtr> values;
  for (const std::weak_ptr<Cell>& entry : waiting_) {
    if (const auto cell = entry.lock(); cell && cell->value && cell->value->call) values.push_back(cell->value);
  }
  return values;
}

std::vector<std::shared_ptr<Cell>> Tape::waiting_images() const {
  std::vector<std::shared_ptr<Cell>> cells;
  std::unordered_set<const Cell*> seen;
  for (const std::weak_ptr<Cell>& entry : waiting_) {
    const auto cell = entry.lock();
    if (cell && cell->value && cell->value->call && cell->value->channels > 1 && seen.insert(cell.get()).second)
      cells.push_back(cell);
  }
  return cells;
}

void Tape::forget(size_t waiting, size_t overwritten_count) {
  waiting_.erase(waiting_.begin(), waiting_.begin() + static_cast<ptrdiff_t>(std::min(waiting, waiting_.size())));
  const auto end = overwritten.begin() + static_cast<ptrdiff_t>(std::min(overwritten_count, overwritten.size()));
  const std::vector<Overwritten> dropped(std::make_move_iterator(overwritten.begin()), std::make_move_iterator(end));
  overwritten.erase(overwritten.begin(), end);
}

}  // namespace pumice::python::lazy

// Immutable values, the recorded calls that will compute them, and the cells in which PyTorch's storages hold them.
#include "python/lazy/values.hpp"

#include <algorithm>
#include <iterator>
#include <string_view>

#include "pumice/errors.hpp"

namespace pumice::python::lazy {
namespace {

// Each storage that is alive has a range of addresses of its own, which no processor maps. So a tensor's address leads
// to its cell, and libraries can tell tied weights by their addresses.
constexpr uint64_t kFirstAddress = uint64_t{1} << 62;
constexpr int kRangeBits = 38;
constexpr uint64_t kMaxRanges = kFirstAddress >> kRangeBits;

struct Ranges {
  std::vector<Cell*> cells;
  std::vector<size_t> unused;
};

Ranges& ranges() {
  static auto* const kRanges = new Ranges;  // never destroyed, since tensors may outlive the interpreter
  return *kRanges;
}

class Range {
 public:
  explicit Range(std::shared_ptr<Cell> cell) : cell_(std::move(cell)) {
    auto& [cells, unused] = ranges();
    if (cell_->bytes >= int64_t{1} << kRangeBits || (unused.empty() && cells.size() == kMaxRanges))
      throw DeviceError(DeviceError::Reason::kOutOfMemory, "the device holds under 2^24 tensors of under 256 GiB each");
    if (unused.empty()) {
      unused.push_back(cells.size());
      cells.push_back(nullptr);
    }
    index_ = unused.back();
    unused.pop_back();
    cells[index_] = cell_.get();
  }
  ~Range() {
    ranges().cells[index_] = nullptr;
    ranges().unused.push_back(index_);
  }
  Range(const Range&) = delete;
  Range& operator=(const Range&) = delete;

  uint64_t address() const { return kFirstAddress + (uint64_t{index_} << kRangeBits); }

 private:
  std::shared_ptr<Cell> cell_;
  size_t index_ = 0;
};

uint64_t calls_made = 0;

}  // namespace

size_t KeyHash::operator()(const Key& key) const {
  return std::hash<std::string_view>()({reinterpret_cast<const char*>(key.data()), key.size() * sizeof(int64_t)});
}

Call::Call(SignaturePtr signature, std::vector<ValuePtr> inputs, std::vector<Number> numbers)
    : signature(std::move(signature)), inputs(std::move(inputs)), numbers(std::move(numbers)), serial(calls_made++) {}

Call::~Call() {
  while (!inputs.empty()) {
    const ValuePtr input = std::move(inputs.back());
    inputs.pop_back();
    if (input.use_count() > 1 || input->call.use_count() != 1) continue;
    std::ranges::move(input->call->inputs, std::back_inserter(inputs));
    input->call->inputs.clear();
  }
}

nb::object tensor_over(std::shared_ptr<Cell> cell, const Layout& layout) {
  auto range = std::make_shared<Range>(std::move(cell));
  const uint64_t address = range->address();
  return make_tensor(layout, address, std::move(range));
}

Location locate(uint64_t address) {
  const uint64_t index = (address - kFirstAddress) >> kRangeBits;
  if (index >= ranges().cells.size()) return {};
  return {ranges().cells[index], static_cast<int64_t>(address % (uint64_t{1} << kRangeBits))};
}

Location locate(nb::handle tensor, const TensorView& view) {
  // A tensor with no elements has no address, and its offset may be anything.
  const bool has_address = view.place == TensorView::Place::kDevice && element_count(view.shape) > 0;
  const Location location =
      locate(has_address ? view.address : nb::cast<uint64_t>(tensor.attr("untyped_storage")().attr("data_ptr")()));
  if (location.cell == nullptr) throw Error("this tensor's storage does not belong to the device \"pumice\"");
  return location;
}

}  // namespace pumice::python::lazy

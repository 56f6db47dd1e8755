// Calling a function of the host's in the middle of a plan.
#include "execute/callback.hpp"

#include <algorithm>

#include "base/check.hpp"
#include "execute/array_storage.hpp"
#include "graph/host_function.hpp"
#include "hal/binding_table.hpp"
#include "hal/process_gate.hpp"

namespace pumice::execute {

// The function sees only copies. It may keep them, and the process may end while it runs and unmap the signals.
void run_callback(const plan::Stage::Callback& callback, const TableLayout& layout, hal::BindingTable table,
                  std::span<const int64_t> symbols) {
  const auto address = [&](plan::TensorId signal) { return hal::resolve(layout.tensors[signal], table).mapped(); };
  std::vector<Literal> operands;
  for (const auto& [signal, type] : callback.operands) {
    const std::vector<int64_t> shape = evaluate(type.shape, symbols);
    const std::byte* first = address(signal);
    operands.emplace_back(type.dtype, shape, std::vector(first, first + byte_count(type.dtype, shape)));
  }

  std::vector<Literal> results;
  hal::outside_gate([&] { results = callback.function->run(operands); });

  const auto has_type = [&](const Literal& result, const TensorType& type) {
    return result.dtype() == type.dtype && result.shape() == evaluate(type.shape, symbols);
  };
  ensure(std::ranges::equal(results, callback.function->results, has_type), "a callback gave results of other types");
  for (size_t i = 0; i < results.size(); ++i) std::ranges::copy(results[i].bytes(), address(callback.results[i]));
}

}  // namespace pumice::execute

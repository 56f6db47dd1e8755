// A piece of a script, and the compilations of it that runs have needed.
#include "runtime/compiled_piece.hpp"

#include <algorithm>

#include "base/activity.hpp"
#include "base/check.hpp"
#include "graph/print.hpp"
#include "graph/source.hpp"
#include "passes/passes.hpp"
#include "runtime/cpu_evaluator.hpp"
#include "runtime/signature.hpp"

namespace pumice::runtime {
namespace {

constexpr size_t kMaxCompilations = 32;
constexpr size_t kMaxSymbolicElements = 64;

DType dtype_of(const Held& tensor) {
  return std::visit([](const auto& held) { return held.dtype(); }, tensor);
}

bool can_be_sizes(const Literal& value) {
  return (value.dtype() == DType::kI64 || value.dtype() == DType::kI32) && value.size() <= kMaxSymbolicElements;
}

// Marks the entries in which `now` differs from `first`, or all of them if the two differ in length.
void mark_changes(std::span<const int64_t> first, std::span<const int64_t> now, std::vector<bool>& is_open) {
  is_open.resize(std::max(is_open.size(), now.size()));
  for (size_t i = 0; i < now.size(); ++i) is_open[i] = is_open[i] || first.size() != now.size() || first[i] != now[i];
}

// 0 and 1 stay constants, since so much hangs on them. So do numbers that stand for "the end".
Shape with_symbols(std::span<const int64_t> numbers, const std::vector<bool>& is_open, std::vector<int64_t>& symbols) {
  Shape sizes = to_shape(numbers);
  for (size_t i = 0; i < numbers.size(); ++i) {
    if (!is_open[i] || numbers[i] <= -kMaxElements || numbers[i] >= kMaxElements || std::abs(numbers[i]) < 2) continue;
    const auto index = static_cast<int>(std::ranges::find(symbols, std::abs(numbers[i])) - symbols.begin());
    if (index == std::ssize(symbols)) symbols.push_back(std::abs(numbers[i]));
    sizes[i] = Size::symbol(index) * (numbers[i] < 0 ? -1 : 1);
  }
  return sizes;
}

}  // namespace

Literal elements_of(const Held& tensor) {
  const auto* array = std::get_if<Array>(&tensor);
  return array ? to_literal(*array) : std::get<Literal>(tensor);
}

const std::vector<int64_t>& sizes_of(const Held& tensor) {
  const auto* array = std::get_if<Array>(&tensor);
  return array ? array->shape() : std::get<Literal>(tensor).shape();
}

const Literal& PieceSetting::readable(const Literal& literal) const {
  if (!compiler.files().holds(literal)) return literal;
  const auto known = copies.find(literal);
  return (known != copies.end() ? known : copies.emplace(literal, compiler.files().detached(literal)).first)->second;
}

HostView PieceSetting::view_of(const Literal& literal) const {
  return {literal.dtype(), literal.shape(), readable(literal).bytes()};
}

void CompiledPiece::observe(History& history, const Held& input) {
  if (history.open_axes.empty()) history.shape = sizes_of(input);
  mark_changes(history.shape, sizes_of(input), history.open_axes);
  const auto* value = std::get_if<Literal>(&input);
  if (value && !history.value) history.value = *value;
  history.is_constant = history.is_constant && value && *value == history.value;
  if (value && history.value && can_be_sizes(*value) && can_be_sizes(*history.value))
    mark_changes(history.value->integers(), value->integers(), history.open_elements);
}

CompiledPiece::Signature CompiledPiece::signature_of(std::span<const Held> inputs, bool exact) const {
  Signature signature;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const History& history = histories_[i];
    Form& form = signature.forms.emplace_back(Form{{dtype_of(inputs[i]), to_shape(sizes_of(inputs[i]))}, {}, {}});
    if (history.is_constant || history.is_read) {
      const auto& value = std::get<Literal>(inputs[i]);
      if (exact || !can_be_sizes(value) || history.open_elements.size() < value.size()) {
        form.value = value;
      } else {
        form.sizes = with_symbols(value.integers(), history.open_elements, signature.symbols);
      }
    } else if (!exact) {
      form.type.shape = with_symbols(sizes_of(inputs[i]), history.open_axes, signature.symbols);
    }
  }
  return signature;
}

const CompiledPiece::Compilation* CompiledPiece::compile(const Signature& signature) {
  std::optional<Compilation> compiled = setting_.compiler.files().while_unchanged([&] { return build(signature); });
  if (!compiled) return nullptr;
  if (compilations_.size() == kMaxCompilations) compilations_.pop_back();
  return &compilations_.emplace_front(std::move(*compiled));
}

std::optional<CompiledPiece::Compilation> CompiledPiece::build(const Signature& signature) {
  const CpuEvaluator evaluator;
  Module module;
  Function& function = module.functions.emplace_back();
  Builder builder(evaluator, function.guards);
  std::vector<size_t> fed;
  for (size_t i = 0; i < signature.forms.size(); ++i) {
    if (signature.forms[i].value || signature.forms[i].sizes) continue;
    builder.parameter(signature.forms[i].type);
    fed.push_back(i);
  }
  // A call binds symbols through the sizes of parameters, so an empty one ends the list.
  const auto last_symbol = static_cast<int>(signature.symbols.size()) - 1;
  builder.parameter({DType::kBool, {0, last_symbol < 0 ? Size(1) : Size::symbol(last_symbol)}});
  std::vector<Value> inputs;
  uint32_t parameter = 0;
  for (const auto& [type, value, sizes] : signature.forms)
    inputs.push_back(value   ? builder.constant(*value)
                     : sizes ? builder.sizes(type, *sizes)
                             : Value(builder, {parameter++, 0}));

  Compilation compiled{signature.forms};
  try {
    const std::vector<Value> results = recipe_(builder, inputs);
    function.body = std::move(builder).finish(results);
  } catch (const NeedsSpecialization& needs) {
    for (const int index : needs.values_of) histories_[fed.at(index)].is_read = true;
    if (!needs.values_of.empty()) return std::nullopt;
    ensure(!signature.symbols.empty(), "a piece asks for the sizes that it was given");
    compiled.needs_exact_sizes = true;
  } catch (const ModelError&) {
    if (signature.symbols.empty()) throw;
    compiled.needs_exact_sizes = true;  // which settles it, and puts numbers in the message
  }

  if (!compiled.needs_exact_sizes) {
    Graph& body = function.body;
    function.parameters.resize(body.parameter_count);
    function.results.resize(body.results.size());
    passes::optimize(module, evaluator, setting_.compiler.target().fast_paths);
    for (const Ref result : std::exchange(body.results, {})) {
      const auto* constant = body[result].as<op::Constant>();
      compiled.results.push_back(constant ? std::optional(constant->value) : std::nullopt);
      if (!constant) body.results.push_back(result);
    }
    compiled.guards = function.guards;
    if (!body.results.empty()) {
      body = extract(body, body.results, true);
      compiled.text = to_string(body);
      compiled.executable =
          std::make_unique<Executable>(setting_.compiler, body, setting_.precision, SizeOutlook{function.guards, {}});
      ++compilations_made_;
    }
  }
  return compiled;
}

std::vector<Held> CompiledPiece::run(std::span<const Held> given) {
  check_cancelled();
  std::vector<Held> inputs(given.begin(), given.end());
  histories_.resize(inputs.size());
  for (bool exact = false;;) {
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (histories_[i].is_read) inputs[i] = elements_of(inputs[i]);
      observe(histories_[i], inputs[i]);
    }
    const Signature signature = signature_of(inputs, exact);
    const auto known = std::ranges::find(compilations_, signature.forms, &Compilation::forms);
    const bool is_known = known != compilations_.end();
    if (is_known) compilations_.splice(compilations_.begin(), compilations_, known);
    const Compilation* compiled = is_known ? &*known : compile(signature);
    if (!compiled) continue;
    const auto holds = [&](const Guard& guard) { return guard.holds(signature.symbols); };
    if (!compiled->needs_exact_sizes && std::ranges::all_of(compiled->guards, holds))
      return launch(*compiled, inputs, signature.symbols);
    ensure(!std::exchange(exact, true), "a piece that was compiled for exact sizes refuses them");
  }
}

std::vector<Held> CompiledPiece::launch(const Compilation& compiled, std::span<const Held> inputs,
                                        std::span<const int64_t> symbols) {
  std::vector<InputValue> values;
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (compiled.forms[i].value || compiled.forms[i].sizes) continue;
    const auto* literal = std::get_if<Literal>(&inputs[i]);
    values.push_back(literal ? InputValue(setting_.view_of(*literal)) : std::get<Array>(inputs[i]));
  }
  values.emplace_back(HostView(DType::kBool, {0}, {}));
  std::vector<const InputValue*> pointers;
  for (const InputValue& value : values) pointers.push_back(&value);
  Call call = setting_.call;
  call.inputs = pointers;
  call.symbols = symbols;
  call.destination = Destination::kDevice;
  call.serial = ++setting_.call.serial;
  const std::vector<Array> arrays = compiled.executable ? compiled.executable->run(call) : std::vector<Array>();

  std::vector<Held> results;
  auto array = arrays.begin();
  for (const std::optional<Literal>& constant : compiled.results)
    results.push_back(constant ? Held(*constant) : *array++);
  return results;
}

void CompiledPiece::count(ModelStats& stats) const {
  stats.specializations += compilations_made_;
  for (const Compilation& compiled : compilations_)
    stats.recordings += compiled.executable ? compiled.executable->recordings_made() : 0;
}

std::pair<std::string, const Executable*> CompiledPiece::latest() const {
  if (compilations_.empty()) return {};
  return {compilations_.front().text, compilations_.front().executable.get()};
}

}  // namespace pumice::runtime

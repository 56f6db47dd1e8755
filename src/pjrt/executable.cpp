// Executables: compiling a program, and running it on buffers.
#include <algorithm>
#include <atomic>
#include <chrono>

#include "base/activity.hpp"
#include "base/check.hpp"
#include "execute/array_storage.hpp"
#include "formats/stablehlo/import.hpp"
#include "formats/stablehlo/program.hpp"
#include "model/assembly.hpp"
#include "pjrt/buffer.hpp"
#include "pjrt/entries.hpp"
#include "pjrt/event.hpp"
#include "pjrt/plugin.hpp"

namespace pumice::pjrt {

/// The results' types, in the lists that PJRT asks for.
struct ResultLists {
  explicit ResultLists(std::span<const stablehlo::Type> results)
      : memory_kinds(results.size(), kMemoryKind.data()), memory_kind_sizes(results.size(), kMemoryKind.size()) {
    for (const stablehlo::Type& type : results) {
      types.push_back(is_token(type) ? api::ElementType::kToken : element_type_of(type.dtype, type.is_complex()));
      sizes.insert(sizes.end(), type.shape.begin(), type.shape.end());
      ranks.push_back(type.shape.size());
    }
  }

  std::vector<api::ElementType> types;
  std::vector<int64_t> sizes;
  std::vector<size_t> ranks;
  std::vector<const char*> memory_kinds;
  std::vector<size_t> memory_kind_sizes;
};

/// PJRT has handles to an executable and to its loaded form, and both are one of these.
struct Executable {
  struct Compiled {
    Client& client;
    stablehlo::Program program;
    ResultLists results;
    Model model;
  };

  std::shared_ptr<const Compiled> compiled;
  std::atomic<bool> is_deleted = false;
};

namespace {

stablehlo::Program read_program(const api::Program& given) {
  require<UnsupportedError>(api::text_of(given.format) == "mlir", "Pumice compiles StableHLO, and not the format {:?}",
                            api::text_of(given.format));
  const std::span<const std::byte> code = std::as_bytes(given.code.items());
  if (!stablehlo::is_bytecode(code) || !framework().to_text)
    return stablehlo::open_program(code, framework().call_host);
  return stablehlo::open_program(framework().to_text(code), framework().call_host);
}

// With one device, the options have nothing to say that concerns us.
void compile_program(api::ClientCompile& record) {
  const stablehlo::Program program = read_program(*record.program);
  const Model model = model::assemble({{"main", program.source}}, {}, {.device = record.client->device});
  if (framework().after_compiling) framework().after_compiling();
  using Compiled = Executable::Compiled;
  record.executable = new Executable{
      std::make_shared<Compiled>(Compiled{*record.client, program, ResultLists(program.results), model})};
}

std::vector<Input> inputs_of(const api::LoadedExecutableExecute& record) {
  const Executable::Compiled& compiled = *record.executable->compiled;
  const std::vector<stablehlo::Type>& arguments = compiled.program.arguments;
  require<InputError>(record.num_devices == 1, "there is one device, and not {}", record.num_devices);
  require<InputError>(record.num_args == arguments.size(), "the program takes {} arguments, but is given {}",
                      arguments.size(), record.num_args);
  std::vector<bool> is_donated = compiled.program.is_donated;
  for (const int64_t kept : record.options->non_donatable_input_indices.items()) {
    if (kept >= 0 && kept < std::ssize(is_donated)) is_donated[kept] = false;
  }

  std::vector<Input> inputs;
  inputs.reserve(arguments.size());
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (is_token(arguments[i])) continue;  // callbacks end before this call does, so nothing is left to order
    const Buffer& buffer = *record.argument_lists[0][i];
    require<InputError>(!buffer.is_deleted(), "argument {} has been deleted, or donated to an earlier call", i);
    require<InputError>(buffer.array() != nullptr, "argument {} is a token, but must be {}", i, arguments[i]);
    inputs.push_back({compiled.model.inputs()[inputs.size()].name, *buffer.array(), is_donated[i]});
  }
  return inputs;
}

// Asking may mean waiting for Python's lock, so a short call never does.
constexpr std::chrono::milliseconds kAskingInterval{100};
thread_local std::optional<std::chrono::steady_clock::time_point> next_asking;  // none on a thread that only helps

bool is_interrupted() {
  if (!next_asking || std::chrono::steady_clock::now() < *next_asking) return false;
  next_asking = std::chrono::steady_clock::now() + kAskingInterval;
  return framework().is_interrupted();
}

// The framework raises its own exception for an interrupt as soon as the call returns, and an error of ours would take
// its place. So the call seems to succeed, with results that are already deleted.
Outputs run_until_interrupted(const Executable::Compiled& compiled, const std::vector<Input>& inputs) try {
  next_asking = std::chrono::steady_clock::now() + kAskingInterval;
  const Activity activity({.is_interrupted = framework().is_interrupted ? is_interrupted : nullptr});
  return compiled.model(inputs);
} catch (const Cancelled&) {
  std::vector<Output> deleted;
  for (const auto& [dtype, shape] : stablehlo::packed_types(compiled.program.results)) {
    deleted.push_back({"", execute::make_array(compiled.client.device, dtype, to_constants(shape), nullptr)});
    execute::storage_of(deleted.back().value).donate();
  }
  return Outputs(std::move(deleted));
}

void run_program(const api::LoadedExecutableExecute& record) {
  require<InputError>(!record.executable->is_deleted, "the executable has been deleted");
  const Executable::Compiled& compiled = *record.executable->compiled;
  const Outputs outputs = run_until_interrupted(compiled, inputs_of(record));
  if (record.device_complete_events != nullptr)
    record.device_complete_events[0] =
        event_of(outputs.size() > 0 ? execute::storage_of(outputs[0]).completion : nullptr);
  for (size_t i = 0, next = 0; i < compiled.results.types.size(); ++i) {
    const api::ElementType type = compiled.results.types[i];
    const auto array = type == api::ElementType::kToken ? std::nullopt : std::optional(outputs[next++]);
    record.output_lists[0][i] = new Buffer(compiled.client, type, array);
  }
}

const ResultLists& results_of(const Executable& executable) { return executable.compiled->results; }

}  // namespace

void offer_executables(api::Table& table) {
  offer(table.client_compile, [](auto& record) { compile_program(record); });
  offer(table.loaded_executable_execute, [](const auto& record) { run_program(record); });
  offer(table.loaded_executable_delete, [](const auto& action) { action.object->is_deleted = true; });
  offer_to_destroy(table.executable_destroy);
  offer_to_destroy(table.loaded_executable_destroy);
  answer(table.loaded_executable_is_deleted, [](const Executable& self) { return self.is_deleted.load(); });
  answer(table.loaded_executable_get_executable, [](const Executable& self) { return new Executable{self.compiled}; });
  answer(table.loaded_executable_addressable_devices,
         [](const Executable& self) { return self.compiled->client.as_list(); });

  answer(table.executable_name, [](const Executable&) { return api::list_of(std::string_view("main")); });
  answer(table.executable_size_of_generated_code_in_bytes, [](const Executable&) { return 0; });
  for (auto* entry : {&table.executable_num_replicas, &table.executable_num_partitions})
    answer(*entry, [](const Executable&) { return 1; });

  answer(table.executable_num_outputs, [](const Executable& self) { return results_of(self).types.size(); });
  answer(table.executable_output_element_types,
         [](const Executable& self) { return api::list_of(results_of(self).types); });
  offer(table.executable_output_dimensions, [](api::ExecutableOutputDimensions& record) {
    const ResultLists& results = results_of(*record.executable);
    record.num_outputs = results.types.size();
    record.dims = results.sizes.data();
    record.dim_sizes = results.ranks.data();
  });
  offer(table.executable_output_memory_kinds, [](api::ExecutableOutputMemoryKinds& record) {
    const ResultLists& results = results_of(*record.executable);
    record.num_outputs = results.types.size();
    record.memory_kinds = results.memory_kinds.data();
    record.memory_kind_sizes = results.memory_kind_sizes.data();
  });
}

}  // namespace pumice::pjrt

// What a model looks like on its way to the device, for people to read.
#include "diagnostics/dumps.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <map>

#include "base/check.hpp"
#include "base/log.hpp"
#include "execute/cpu_evaluator.hpp"
#include "formats/stablehlo/write.hpp"
#include "hal/forwarding_device.hpp"
#include "model/loaded_model.hpp"
#include "plan/work.hpp"

namespace pumice::diagnostics {
namespace {

constexpr size_t kMaxListedOperations = 5;

// "convolution + add, max [196, 64]"
std::string describe(const plan::Step& step) {
  std::vector<std::string_view> operations;
  for (const plan::Instruction& instruction : step.body) {
    const auto* apply = instruction.as<plan::body::Apply>();
    if (apply && std::ranges::count(operations, info(apply->op).name) == 0) operations.push_back(info(apply->op).name);
  }
  if (operations.size() > kMaxListedOperations) {
    operations.resize(kMaxListedOperations);
    operations.back() = "...";
  }
  return fmt::format("{}{}{} [{}, {}]", plan::kind_of(step), operations.empty() ? "" : " + ",
                     fmt::join(operations, ", "), step.rows, step.columns);
}

void add_plan(Diagram& diagram, const compile::CompiledGraph& graph) {
  const plan::Plan& plan = graph.plan;
  const Function& function = graph.subgraph.function;
  std::map<plan::TensorId, std::set<size_t>> writers;
  const auto add_port = [&](const std::string& name, const TensorType& type, plan::TensorId tensor, bool is_input) {
    diagram.boxes.push_back({Diagram::Kind::kPort, name, format_as(type), writers[tensor]});
    if (is_input) writers[tensor].insert(diagram.boxes.size() - 1);
  };
  for (size_t parameter = 0, inputs = 0; const std::string& name : function.parameter_names) {
    const auto state = std::ranges::find(plan.states, parameter++, &plan::State::parameter);
    const auto [tensor, type] =
        state != plan.states.end() ? plan::Plan::Port{state->tensor, state->before} : plan.inputs[inputs++];
    add_port(name.empty() ? "input" : name, type, tensor, true);
  }
  for (const plan::Segment& segment : plan.segments) {
    for (const plan::Step& step : segment) {
      Diagram::Box box{step.anchor ? Diagram::Kind::kAnchor : Diagram::Kind::kOther, step.name, describe(step), {}};
      for (const plan::TensorId tensor : step.reads())
        box.sources.insert(writers[tensor].begin(), writers[tensor].end());
      for (const plan::TensorId tensor : step.writes()) writers[tensor].insert(diagram.boxes.size());
      diagram.boxes.push_back(std::move(box));
    }
  }
  for (size_t i = 0; i < plan.outputs.size(); ++i) {
    const std::string& name = function.result_names[i];
    add_port(name.empty() ? "output" : name, plan.outputs[i].type, plan.outputs[i].tensor, false);
  }
}

/// Another device's kernels can be generated on this one, though not run. It has what nearly all of its kind have.
class StandIn final : public hal::ForwardingDevice {
 public:
  StandIn(const pumice::Device& device, Target::Kind kind)
      : ForwardingDevice(hal_of(device)), target_{.kind = kind, .cores = 16} {
    target_.max_binding_bytes = target_.max_buffer_bytes = uint64_t{1} << 30;
    target_.max_workgroup_threads = 256;
    target_.shared_memory_bytes = 32 << 10;
    target_.max_workgroups = {65535, 65535, 65535};
    target_.storage_8bit = target_.storage_16bit = target_.int64 = kind == Target::Kind::kOpenCl;
  }

  const Target& target() const override { return target_; }

 private:
  Target target_;
};

std::string code_of(const ProgramSource& program) {
  if (const auto* kernel = std::get_if<OpenClKernel>(&program.code)) return kernel->text;
  const std::vector<uint32_t>& words = std::get<SpirvKernel>(program.code).words;
  return {reinterpret_cast<const char*>(words.data()), words.size() * sizeof words[0]};
}

std::vector<std::vector<int64_t>> fixed_shapes(std::span<const TensorInfo> inputs) {
  std::vector<std::vector<int64_t>> shapes;
  for (const TensorInfo& input : inputs) {
    const auto is_fixed = [](const Dimension& dimension) { return std::holds_alternative<int64_t>(dimension); };
    require<UnsupportedError>(input.shape && std::ranges::all_of(*input.shape, is_fixed),
                              "StableHLO is written for fixed shapes, but {:?} is {}", input.name,
                              describe_type(input));
    shapes.emplace_back();
    for (const Dimension& dimension : *input.shape) shapes.back().push_back(std::get<int64_t>(dimension));
  }
  return shapes;
}

// Takes the model through the pipeline as far as `goal`, for inputs of these shapes, or with none, of their fixed ones.
std::shared_ptr<compile::CompiledGraph> compile_partly(const Model& model,
                                                       const std::vector<std::vector<int64_t>>& shapes,
                                                       compile::Compiler& compiler, compile::Options::Goal goal) {
  constexpr std::string_view kRefusal = "the model is no single graph with fixed shapes, as values decide its sizes";
  model::LoadedModel& loaded = model::loaded(model);
  require<InputError>(shapes.empty() || shapes.size() == model.inputs().size(), "there must be a shape for each input");
  const std::vector<Argument> arguments =
      loaded.exact_arguments(shapes.empty() ? fixed_shapes(model.inputs()) : shapes);
  const compile::Options options{.precision = loaded.functions().precision, .keeps_parameters = true, .goal = goal};
  try {
    return compile::run_pipeline(loaded.function().cache.import_for(arguments, Reading::kNone), compiler,
                                 execute::CpuEvaluator(), options)
        .at(0);
  } catch (const NeedsSpecialization&) {
    fail<UnsupportedError>(kRefusal);
  } catch (const NeedsHost&) {
    fail<UnsupportedError>(kRefusal);
  }
}

}  // namespace

std::string text_of(const Model& model) {
  std::string text;
  for (const auto& subgraph : model::loaded(model).latest_subgraphs())
    text += subgraph->graph().text + to_string(subgraph->plan());
  return text;
}

Diagram diagram_of(const Model& model) {
  Diagram diagram;
  for (const auto& subgraph : model::loaded(model).latest_subgraphs()) add_plan(diagram, subgraph->graph());
  return diagram;
}

std::string stablehlo_of(const Model& model, const std::vector<std::vector<int64_t>>& shapes) {
  model::Functions& functions = model::loaded(model).functions();
  const ForkCheck::Use use(functions.fork_check);
  return functions.bundle.files.while_unchanged([&] {
    return stablehlo::write(
        compile_partly(model, shapes, functions.compiler, compile::Options::Goal::kOptimized)->subgraph.function);
  });
}

std::vector<std::filesystem::path> files_of(const Model& model) { return model::loaded(model).bundle().files.paths(); }

uint64_t stored_weight_bytes(const Model& model) {
  const Bundle& bundle = model::loaded(model).bundle();
  std::vector<Literal> constants;
  for (const Variable& variable : bundle.variables) constants.push_back(variable.initial_value);
  bundle.files.while_unchanged([&] {
    for (const Bundle::Function& function : bundle.functions)
      std::ranges::move(function.source->constants(), std::back_inserter(constants));
  });
  uint64_t total = 0;
  std::set<const std::byte*> counted;  // functions share weights
  for (const Literal& constant : constants) {
    const std::span<const std::byte> bytes = (constant.packed() != nullptr ? *constant.packed() : constant).bytes();
    if (!bytes.empty() && counted.insert(bytes.data()).second) total += bytes.size();
  }
  return total;
}

std::vector<KernelCode> kernels_of(const Model& model, const std::vector<std::vector<int64_t>>& shapes,
                                   Target::Kind kind) {
  const Device own = model.device();
  compile::Compiler compiler(hal_of(own)->target().kind == kind ? own : Device(std::make_shared<StandIn>(own, kind)));
  const plan::Backend& backend = compiler.backend();
  const plan::Plan plan = model::loaded(model).bundle().files.while_unchanged([&] {
    plan::Plan fused = compile_partly(model, shapes, compiler, compile::Options::Goal::kPlanned)->plan;
    return backend.refine(fused, {}).value_or(fused);
  });

  std::vector<KernelCode> kernels;
  std::set<std::string> known;
  for (const plan::Segment& segment : plan.segments) {
    for (const plan::Step& step : segment) {
      try {
        for (const plan::Launch& launch : backend.compile(plan, step, {}, {}).launches) {
          std::string code = code_of(launch.program);
          if (known.insert(code).second) kernels.push_back({launch.program.name, std::move(code)});
        }
      } catch (const UnsupportedError& error) {
        log_message(LogLevel::kWarning, fmt::format("node {:?} has no kernel: {}", step.name, error.what()));
      }
    }
  }
  return kernels;
}

}  // namespace pumice::diagnostics

std::string pumice::Model::dump() const {
  const ForkCheck::Use use = impl_->use();
  std::string text = diagnostics::text_of(*this);
  if (text.empty()) return "The model is compiled when it is first called.\n";
  for (const auto& subgraph : impl_->latest_subgraphs()) text += subgraph->list_launches();
  return text;
}

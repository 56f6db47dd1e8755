// What a model looks like on its way to the device, for the command to show.
#include "runtime/stages.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <map>

#include "base/check.hpp"
#include "base/log.hpp"
#include "gpu/backend.hpp"
#include "hal/forwarding_device.hpp"
#include "plan/fusion.hpp"
#include "plan/storage.hpp"
#include "plan/work.hpp"
#include "runtime/loaded_model.hpp"

namespace pumice::runtime {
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

// With no interface, the plan is a piece of a script, and its ports have no names.
void add_plan(Diagram& diagram, const plan::Plan& plan, const Interface* interface) {
  std::map<plan::TensorId, std::set<size_t>> writers;
  const auto add_port = [&](const std::string& name, const TensorType& type, plan::TensorId tensor, bool is_input) {
    diagram.boxes.push_back({Diagram::Kind::kPort, name, format_as(type), writers[tensor]});
    if (is_input) writers[tensor].insert(diagram.boxes.size() - 1);
  };
  for (size_t i = 0; i < plan.inputs.size(); ++i) {
    const bool is_named = interface && i < interface->inputs.size();
    add_port(is_named ? interface->inputs[i].name : "input", plan.inputs[i].type, plan.inputs[i].tensor, true);
  }
  for (size_t i = 0; i < plan.states.size(); ++i)
    add_port(interface->states[i].name, plan.states[i].before, plan.states[i].tensor, true);
  for (const plan::Segment& segment : plan.segments) {
    for (const plan::Step& step : segment) {
      Diagram::Box box{step.anchor ? Diagram::Kind::kAnchor : Diagram::Kind::kOther, step.name, describe(step), {}};
      for (const plan::TensorId tensor : step.reads())
        box.sources.insert(writers[tensor].begin(), writers[tensor].end());
      for (const plan::TensorId tensor : step.writes()) writers[tensor].insert(diagram.boxes.size());
      diagram.boxes.push_back(std::move(box));
    }
  }
  for (size_t i = 0; i < plan.outputs.size(); ++i)
    add_port(interface ? interface->outputs.at(i).name : "output", plan.outputs[i].type, plan.outputs[i].tensor, false);
}

/// Another device's kernels can be generated on this one, though not run. It has what nearly all of its kind have.
class StandIn final : public hal::ForwardingDevice {
 public:
  StandIn(const pumice::Device& device, Target::Kind kind)
      : ForwardingDevice(device.hal()), target_{.kind = kind, .cores = 16} {
    target_.max_binding_bytes = target_.max_buffer_bytes = uint64_t{1} << 30;
    target_.max_group_threads = 256;
    target_.shared_memory_bytes = 32 << 10;
    target_.max_groups = {65535, 65535, 65535};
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

}  // namespace

std::string text_of(const Model& model) {
  std::string text;
  model.loaded().for_each_latest(
      [&](const std::string& graph, const Executable& executable) { text += graph + to_string(executable.plan()); });
  return text;
}

Diagram diagram_of(const Model& model) {
  Diagram diagram;
  LoadedModel& loaded = model.loaded();
  const Interface* interface = loaded.specializer().script() ? nullptr : &loaded.interface();
  loaded.for_each_latest(
      [&](const std::string&, const Executable& executable) { add_plan(diagram, executable.plan(), interface); });
  return diagram;
}

std::vector<std::filesystem::path> files_of(const Model& model) { return model.loaded().bundle().files.paths(); }

std::vector<KernelCode> kernels_of(const Model& model, const std::vector<std::vector<int64_t>>& shapes,
                                   Target::Kind kind) {
  hal::Device& own = *model.loaded().device().hal();
  StandIn stand_in(model.device(), kind);
  hal::Device& device = own.target().kind == kind ? own : stand_in;
  const Target& target = device.target();
  const std::unique_ptr<plan::Backend> backend = gpu::create_backend(device);
  const plan::Plan plan = model.loaded().bundle().files.while_unchanged([&] {
    plan::Plan fused = plan::fuse(model.loaded().function_for(shapes).body, target);
    plan::choose_storage(fused, model.loaded().specializer().precision(), target);
    backend->pack_weights(fused);
    return backend->refine(fused, {}).value_or(std::move(fused));
  });

  std::vector<KernelCode> kernels;
  std::set<std::string> known;
  for (const plan::Segment& segment : plan.segments) {
    for (const plan::Step& step : segment) {
      try {
        for (const plan::Launch& launch : backend->compile(plan, step, {}, {}).launches) {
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

}  // namespace pumice::runtime

// A plan as text, for people and tests.
#include "graph/print.hpp"

#include <fmt/ranges.h>

#include "base/visit.hpp"
#include "plan/plan.hpp"

namespace pumice::plan {
namespace {

std::string access_text(const Plan& plan, const Access& access) {
  constexpr std::array kPrefixes{"t", "weight", "input", "output", "state", "signal"};  // in the order of Tensor::Role
  const Tensor& tensor = plan.tensors[access.tensor];
  return fmt::format("{}{}:{}{}", kPrefixes.at(static_cast<size_t>(tensor.role)), access.tensor, tensor.dtype,
                     access.layout);
}

std::string instruction_text(const Plan& plan, const Instruction& instruction) {
  return match(
      instruction.kind,  //
      [](const body::Immediate& immediate) { return fmt::format("{:g}", immediate.value.real()); },
      [](const body::Position& position) { return fmt::format("position {}", position.layout); },
      [&](const body::Load& load) { return "load " + access_text(plan, load.from); },
      [&](const body::Lookup& lookup) {
        return fmt::format("load {} + %{} * {}", access_text(plan, lookup.from), lookup.index, lookup.stride);
      },
      [](const body::Anchored&) { return std::string("anchor"); },
      [](const body::Apply& apply) { return fmt::format("{} %{}", apply.op, fmt::join(apply.operands, " %")); },
      [](const body::Reduce& reduce) { return fmt::format("reduce {} %{}", reduce.op, reduce.operand); });
}

std::string step_text(const Plan& plan, const Step& step, const std::string& indent) {
  std::string text = fmt::format("{}step {:?} [{}, {}]\n", indent, step.name, step.rows, step.columns);
  if (step.predicate) text += fmt::format("{}  only if t{}\n", indent, *step.predicate);
  if (step.standalone) {
    text += indent + "  " +
            std::visit([](const auto& op) { return pumice::to_string(Primitive(op)); }, step.standalone->op);
    for (const Access& operand : step.standalone->operands) text += " " + access_text(plan, operand);
    text += " into " + access_text(plan, step.standalone->result) + "\n";
  }
  if (step.anchor) {
    text +=
        indent + "  " + std::visit([](const auto& op) { return pumice::to_string(Primitive(op)); }, step.anchor->op);
    for (const Access& operand : step.anchor->operands) text += " " + access_text(plan, operand);
    text += "\n";
    for (const auto& [operand, indices, extent, stride] : step.anchor->lookups) {
      text += fmt::format("{}  operand {} is one of {} by {} * {}\n", indent, operand, extent,
                          access_text(plan, indices), stride);
    }
  }
  for (size_t id = 0; id < step.body.size(); ++id) {
    text += fmt::format("{}  %{}:{} = {}\n", indent, id, step.body[id].dtype, instruction_text(plan, step.body[id]));
  }
  for (const Store& store : step.stores) {
    text += fmt::format("{}  store %{} {}{}\n", indent, store.value, access_text(plan, store.to),
                        store.index ? fmt::format(" + %{} * {}", store.index->value, store.index->stride) : "");
  }
  return text;
}

std::string stages_text(const Plan& plan, const std::vector<Stage>& stages, const std::string& indent) {
  const std::string inner = indent + "  ";
  std::string text;
  for (const Stage& stage : stages) {
    match(
        stage.kind,
        [&](const Stage::Run& run) {
          for (const Step& step : plan.segments[run.segment]) text += step_text(plan, step, indent);
        },
        [&](const Stage::Branch& branch) {
          text += fmt::format("{0}if signal{1}\n{2}{0}else\n{3}", indent, branch.condition,
                              stages_text(plan, branch.if_true, inner), stages_text(plan, branch.if_false, inner));
        },
        [&](const Stage::Loop& loop) {
          text += indent + (loop.count ? fmt::format("repeat {} times\n", *loop.count)
                                       : fmt::format("while signal{}\n", loop.condition));
          text += stages_text(plan, loop.body, inner);
        },
        [&](const Stage::Callback& callback) {
          text += indent + "callback";
          for (const auto& [signal, type] : callback.operands) text += fmt::format(" signal{}", signal);
          text += fmt::format(" into signal{}\n", fmt::join(callback.results, " signal"));
        });
  }
  return text;
}

}  // namespace

std::string to_string(const Plan& plan) { return stages_text(plan, plan.stages, ""); }

}  // namespace pumice::plan

// Side effects as data flow: a token passes through the callbacks that have them, in the order of the text.
#include <algorithm>
#include <ranges>
#include <set>

#include "base/check.hpp"
#include "formats/stablehlo/operator_table.hpp"
#include "formats/stablehlo/rewrites.hpp"

namespace pumice::stablehlo {
namespace {

class EffectThreader {
 public:
  explicit EffectThreader(ModuleDef& module) : module_(module) {}

  void run() && {
    // Callers mostly come first, so going backwards finds nearly all in one round.
    for (size_t known = SIZE_MAX; std::exchange(known, with_effects_.size()) != with_effects_.size();) {
      for (const FunctionDef& function : module_.functions | std::views::reverse) {
        if (function.body && has_effects(*function.body)) with_effects_.insert(function.name);
      }
    }
    for (FunctionDef& function : module_.functions) {
      if (!function.body || !with_effects_.contains(function.name)) continue;
      function_ = &function;
      Region& body = *function.body;
      body.results.push_back(thread(body, body.arguments.emplace_back(new_token())));
    }
  }

 private:
  bool has_effects(const Region& region) const {
    return std::ranges::any_of(region.operations, [&](const Operation& operation) { return has_effects(operation); });
  }

  bool has_effects(const Operation& operation) const {
    for (const std::string_view key : {"callee", "decomposition"}) {
      if (const Attribute* callee = operation.attributes.find(key)) return with_effects_.contains(callee->word);
    }
    if (const Attribute* flag = operation.attributes.find("has_side_effect"); flag && flag->integer != 0) {
      const std::string name = operator_name(operation);
      return name == kCallback || name == kPartitionedCallback;
    }
    return std::ranges::any_of(operation.regions, [&](const Region& region) { return has_effects(region); });
  }

  ValueNumber new_token() { return add_value(*function_, {.dtype = DType::kBool}); }

  // The value of `condition`, but known only once the token is.
  ValueNumber after(ValueNumber token, ValueNumber condition, Region& region, const Position& position) {
    const ValueNumber result = new_token();
    region.operations.push_back(
        {.name = "stablehlo.and", .position = position, .operands = {condition, token}, .results = {result}});
    return result;
  }

  // Gives the token that follows all of the region's effects.
  ValueNumber thread(Region& region, ValueNumber token) {
    for (Operation& operation : region.operations) {
      if (!has_effects(operation)) continue;
      if (operation.regions.empty()) {
        operation.operands.push_back(token);
      } else if (operation.name == "stablehlo.while") {
        thread_loop(operation, token);
      } else {
        thread_branches(operation, token);
      }
      token = operation.results.emplace_back(new_token());
    }
    return token;
  }

  void thread_branches(Operation& operation, ValueNumber token) {
    const std::string& name = operation.name;
    require<UnsupportedError>(name == "stablehlo.case" || name == "stablehlo.if" || name == "sdy.manual_computation",
                              "{}: a callback with side effects cannot be inside {}", operation.position, name);
    for (Region& branch : operation.regions) {
      branch.captures.push_back(token);
      branch.results.push_back(thread(branch, token));
    }
  }

  void thread_loop(Operation& loop, ValueNumber token) {
    require<ModelError>(loop.regions.size() == 2 && loop.regions[0].results.size() == 1,
                        "{}: a loop needs a condition and a body", loop.position);
    loop.operands.push_back(token);
    // A condition gives only its verdict, so that has to wait for its effects.
    Region& condition = loop.regions[0];
    const ValueNumber before = condition.arguments.emplace_back(new_token());
    if (const ValueNumber last = thread(condition, before); last != before)
      condition.results[0] = after(last, condition.results[0], condition, loop.position);
    // Even a body with no effects must give a new token, or the loop would seem to have no part in it.
    Region& body = loop.regions[1];
    const ValueNumber first = body.arguments.emplace_back(new_token());
    const ValueNumber last = thread(body, first);
    body.results.push_back(last == first ? after(first, first, body, loop.position) : last);
  }

  ModuleDef& module_;
  std::set<std::string, std::less<>> with_effects_;  // the names of functions
  FunctionDef* function_ = nullptr;
};

}  // namespace

void thread_effects(ModuleDef& module) { EffectThreader(module).run(); }

}  // namespace pumice::stablehlo

// The subcommands that look inside a run: profile and tune.
#include <fmt/ranges.h>

#include <algorithm>

#include "base/replace_file.hpp"
#include "cli/commands.hpp"
#include "cli/inputs.hpp"
#include "cli/outputs.hpp"
#include "cli/text.hpp"

namespace pumice::cli {
namespace {

std::string describe(std::span<const TunedStep> steps) {
  Rows rows = {{"Count", "Tried", "Default ms", "Best ms", "Node", "Kernel"}};
  std::string faults;
  double before = 0;
  double after = 0;
  for (const TunedStep& step : steps) {
    const TunedStep::Candidate& first = step.candidates.front();
    const TunedStep::Candidate& best = step.candidates[step.winner];
    before += first.milliseconds * static_cast<double>(step.occurrences);
    after += best.milliseconds * static_cast<double>(step.occurrences);
    rows.push_back({fmt::to_string(step.occurrences), fmt::to_string(step.candidates.size()),
                    fmt::format("{:.4f}", first.milliseconds), fmt::format("{:.4f}", best.milliseconds), step.node,
                    fmt::to_string(fmt::join(best.launches, " + "))});
    for (const TunedStep::Candidate& candidate : step.candidates) {
      if (candidate.verdict != TunedStep::Verdict::kWrong) continue;
      faults += fmt::format("Left out as wrong: {} for {:?}: {}\n", fmt::join(candidate.launches, " + "), step.node,
                            candidate.note);
    }
  }
  return fmt::format("{}\n{}All steps: {:.4f} ms by default, {:.4f} ms tuned\n", table(rows, ">>>>"), faults, before,
                     after);
}

}  // namespace

void profile(const Arguments& arguments) {
  const Model model = load_model(arguments, open_device(arguments));
  require_writable({arguments.csv, arguments.trace}, model, arguments);
  const Inputs inputs = all_inputs(model, arguments);
  const Profile profile = inputs.in_first_call([&] { return model.profile(inputs.views(), arguments.runs); });
  if (!arguments.csv.empty()) replace_file(arguments.csv, profile.to_csv());
  if (!arguments.trace.empty()) replace_file(arguments.trace, profile.to_trace());
  if (arguments.json) return print_with_inputs(profile.to_json(), inputs);
  fmt::print("{}\n{}", profile.to_text(arguments.top), table(inputs.rows()));
}

void tune(const Arguments& arguments) {
  Arguments tuning = arguments;
  tuning.load.tune = {.candidates = arguments.candidates, .all_steps = true, .progress = Progress::count_tuned};
  const Model model = load_model(tuning, open_device(arguments));
  const Inputs inputs = all_inputs(model, arguments);
  inputs.in_first_call([&] { model.run(inputs.views()); });  // which compiles for the sizes that loading left open
  const std::vector<TunedStep> steps = model.tuning();
  if (arguments.json) return fmt::print("{}\n", to_json(steps));
  fmt::print("{}\n", table(inputs.rows()));
  fmt::print("{}", steps.empty() ? fmt::format("There is nothing to tune on {}\n", model.device().info().uri)
                                 : describe(steps));
}

}  // namespace pumice::cli

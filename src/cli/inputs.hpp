// A model's inputs: from files, from literals, or made up.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/check.hpp"
#include "base/text.hpp"
#include "cli/commands.hpp"
#include "cli/media.hpp"
#include "cli/progress.hpp"

namespace pumice::cli {

/// An axis that nothing decided, and that was given the size 1.
struct MadeUpSize {
  std::string input;
  size_t axis = 0;
  std::optional<std::string> name;
};

struct Inputs {
  /// For a call. They borrow from this.
  std::vector<Input> views() const;
  /// For a table: each input, how it was made, and the sizes that were made up.
  Rows rows() const;
  /// Which sizes were made up, and the options that set them. Empty if none was.
  std::string made_up_note() const;

  /// Gives what `call` gives. It is the model's first, and may be long. If it fails, made-up sizes may be to blame.
  auto in_first_call(const auto& call) const {
    try {
      const Progress progress("Running the model");
      return call();
    } catch (const InputError& error) {
      if (made_up.empty()) throw;
      fail<InputError>("{}\n{}", error.what(), made_up_note());
    } catch (const ModelError& error) {
      if (made_up.empty()) throw;
      fail<ModelError>("{}\n{}", error.what(), made_up_note());
    }
  }

  std::vector<PreparedInput> prepared;
  std::vector<MadeUpSize> made_up;
};

/// The files that the --input options name.
std::vector<std::string> input_files(const Model& model, const Arguments& arguments);

/// What the --input options give, in the model's element types. Running the model checks the rest.
Inputs read_inputs(const Model& model, const Arguments& arguments);

/// The same, with the other inputs made up: random floats, and ones, which suit indices and masks.
Inputs all_inputs(const Model& model, const Arguments& arguments);

/// Borrows from `tensors`.
std::vector<Input> as_inputs(const std::vector<formats::Tensor>& tensors);

}  // namespace pumice::cli

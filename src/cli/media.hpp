// What images and sounds have in common as inputs: their options, and which axis of an input is which.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "formats/tensors/tensor.hpp"
#include "pumice/model.hpp"

namespace pumice::cli {

struct Range {
  double low = 0;
  double high = 1;
  bool operator==(const Range&) const = default;
};

/// What is left empty is chosen to suit the input.
struct MediaOptions {
  std::string layout;
  std::string fit;
  std::optional<Range> scale;
  std::string channels;  // these three are for images
  std::vector<double> mean;
  std::vector<double> deviation;
  std::optional<int> rate;  // and this one for sounds
};

/// A tensor for an input, and for one that was not read just as it is, how it was made.
struct PreparedInput {
  formats::Tensor tensor;
  std::string source = {};   ///< In words.
  std::string options = {};  ///< The options that would make the same choices.
};

/// The size of a dimension, unless it is open.
std::optional<int64_t> fixed_size(const Dimension& dimension);

/// A letter for each axis of an input. N marks one of size 1, and C the channels, which may be absent.
class Layout {
 public:
  /// Each of the letters in `required` must stand once. Throws InputError for a layout that does not suit the input.
  Layout(std::string letters, const TensorInfo& input, std::string_view required);

  const std::string& letters() const { return letters_; }
  /// The size that the input demands of an axis, if it does.
  std::optional<int64_t> size(char letter) const;

  /// The input's tensor, from values whose axes have the letters `order` and these sizes. Integers are rounded.
  formats::Tensor arrange(std::span<const float> values, std::string_view order, std::vector<int64_t> sizes) const;

 private:
  std::string letters_;
  const TensorInfo& input_;
};

}  // namespace pumice::cli

// What the models of ai.onnx.ml share: rows of features on the way in, and scores and labels on the way out.
//
// ONNX says little about these operators, and the converters are written to what ONNX Runtime does. So Pumice is too.
#pragma once

#include "formats/onnx/call.hpp"

namespace pumice::onnx {

/// The first input as [rows, features] of this type. A vector is one row.
Value feature_rows(const Call& call, DType dtype = DType::kF32);

/// A list of floats as an f32 constant. Throws ModelError if it does not have this shape's number of elements.
Value reals_as(const Call& call, std::string_view name, const std::vector<int64_t>& shape);

/// In the order of TreeEnsemble's numbers for them.
enum class PostTransform : uint8_t { kNone, kSoftmax, kLogistic, kSoftmaxZero, kProbit };

PostTransform post_transform_of(const Call& call);

/// Of [rows, scores]. A lone score is changed only by kProbit.
Value transform_scores(Value scores, PostTransform transform);

/// The scores of both classes, from that of the second, [rows, 1], which is a probability or else a margin.
Value scores_of_both(Value score, PostTransform transform, bool is_probability);

/// The integer labels of the classes. Text has become such numbers by now: see labels.hpp.
Integers class_labels(const Call& call, std::string_view name);

/// For [rows, classes], the label of the first of the highest scores.
Value label_of_best(Value scores, const Integers& labels);
/// For bool [rows, 1], the second of two labels where it is true.
Value label_of_two(Value is_second, const Integers& labels);

}  // namespace pumice::onnx

// What each operator allows in any of its versions: the kinds of its inputs, and the names of its attributes.
//
// A lowering reads only the attributes that it knows, and composes primitives that take most types. So without this, a
// misspelt attribute or a norm of integers would give an answer.
#include "formats/onnx/schemas.hpp"

#include <algorithm>
#include <ranges>

#include "base/check.hpp"

namespace pumice::onnx {
namespace {

struct Schema {
  std::string_view operators;
  std::string_view inputs;      ///< A letter for each of the first few: floats, integers, numbers, bool, or * for any.
  std::string_view attributes;  ///< Or * for any.
};

constexpr Schema kSchemas[] = {
    {"Abs Erf IsNaN Max Min Neg Relu Sign", "n", ""},
    {"Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Det DynamicQuantizeLinear Exp Expm1 Floor GlobalAveragePool "
     "GlobalMaxPool HardSwish Log Log1p Mean Mish Reciprocal Round Sigmoid Sin Sinh Softplus Softsign Sqrt Sum Tan "
     "Tanh",
     "f", ""},
    {"Add Div Greater Less Mul Pow Sub", "nn", "axis broadcast"},
    {"Affine ParametricSoftplus ScaledTanh", "f", "alpha beta"},
    {"AffineGrid", "fi", "align_corners"},
    {"And Or Xor", "bb", "axis broadcast"},
    {"ArgMax ArgMin", "n", "axis keepdims select_last_index"},
    {"Attention", "fff*ffi",
     "is_causal kv_num_heads left_window_size q_num_heads qk_matmul_output_mode right_window_size scale softcap "
     "softmax_precision"},
    {"AveragePool", "f", "auto_pad ceil_mode count_include_pad dilations kernel_shape pads strides"},
    {"BatchNormalization", "fffff", "epsilon is_test momentum spatial training_mode"},
    {"Bernoulli", "f", "dtype seed"},
    {"BitCast", "", "to"},
    {"BitShift", "ii", "direction"},
    {"BitwiseAnd BitwiseOr BitwiseXor", "ii", ""},
    {"BitwiseNot", "i", ""},
    {"BlackmanWindow HannWindow", "i", "output_datatype periodic"},
    {"Cast", "", "round_mode saturate to"},
    {"CastLike", "", "round_mode saturate"},
    {"CausalConvWithState", "ffff", "activation dilation"},
    {"Celu Elu LeakyRelu Swish ThresholdedRelu", "f", "alpha"},
    {"CenterCropPad Squeeze Unsqueeze", "*i", "axes"},
    {"Clip", "nnn", "max min"},
    {"Col2Im", "*ii", "dilations pads strides"},
    {"Compress", "*b", "axis"},
    {"Concat Flatten", "", "axis"},
    {"ConcatFromSequence", "", "axis new_axis"},
    {"Constant", "", "sparse_value value value_float value_floats value_int value_ints value_string value_strings"},
    {"ConstantOfShape", "i", "value"},
    {"Conv", "fff", "auto_pad dilations group kernel_shape pads strides"},
    {"ConvInteger", "iiii", "auto_pad dilations group kernel_shape pads strides"},
    {"ConvTranspose", "fff", "auto_pad dilations group kernel_shape output_padding output_shape pads strides"},
    {"Crop", "", "border scale"},
    {"CumProd CumSum", "ni", "exclusive reverse"},
    {"DFT", "fii", "axis inverse onesided"},
    {"DeformConv", "fffff", "dilations group kernel_shape offset_group pads strides"},
    {"DepthToSpace SpaceToDepth", "", "blocksize mode"},
    {"DequantizeLinear", "nnn", "axis block_size output_dtype"},
    {"DequantizePacked", "i", "format output_dtype shape"},
    {"Dropout", "nnb", "is_test ratio seed"},
    {"DynamicSlice", "*iii", ""},
    {"Einsum", "n", "equation"},
    {"Equal", "", "axis broadcast"},
    {"Expand SequenceAt SequenceErase", "*i", ""},
    {"EyeLike", "", "dtype k"},
    {"GRU", "ffffif",
     "activation_alpha activation_beta activations clip direction hidden_size layout linear_before_reset "
     "output_sequence"},
    {"Gather GatherElements Scatter", "*i", "axis"},
    {"GatherND", "*i", "batch_dims"},
    {"GeGLU Gelu", "ff", "approximate"},
    {"Gemm", "nnn", "alpha beta broadcast transA transB"},
    {"GlobalLpPool", "f", "p"},
    {"GreaterOrEqual LessOrEqual MatMul PRelu", "nn", ""},
    {"GridSample com.microsoft.GridSample", "*f", "align_corners mode padding_mode"},
    {"GroupNormalization", "fff", "epsilon num_groups stash_type"},
    {"GroupedMatMul", "ffif", "transB"},
    {"HammingWindow", "i", "alpha beta output_datatype periodic"},
    {"HardSigmoid", "f", "alpha beta"},
    {"Hardmax LogCumSumExp LogSoftmax Softmax", "f", "axis"},
    {"Identity NonZero OptionalGetElement OptionalHasElement SequenceConstruct SequenceLength Size", "", ""},
    {"If", "b", "else_branch then_branch"},
    {"ImageScaler", "f", "bias scale"},
    {"InstanceNormalization", "fff", "epsilon"},
    {"IsInf", "n", "detect_negative detect_positive"},
    {"LRN", "f", "alpha beta bias size"},
    {"LSTM", "ffffifff",
     "activation_alpha activation_beta activations clip direction hidden_size input_forget layout output_sequence"},
    {"LayerNormalization", "fff", "*"},
    {"LinearAttention", "ffffff", "chunk_size kv_num_heads q_num_heads scale update_rule v_num_heads"},
    {"Loop", "ib", "body"},
    {"LpNormalization", "f", "axis p"},
    {"LpPool", "f", "auto_pad ceil_mode dilations kernel_shape p pads strides"},
    {"MatMulInteger", "iiii", ""},
    {"MaxPool", "n", "auto_pad ceil_mode dilations kernel_shape pads storage_order strides"},
    {"MaxRoiPool", "ff", "pooled_shape spatial_scale"},
    {"MaxUnpool", "fii", "kernel_shape pads strides"},
    {"MeanVarianceNormalization", "f", "across_channels axes epsilon normalize_variance"},
    {"MelWeightMatrix", "iiiff", "output_datatype"},
    {"Mod", "nn", "fmod"},
    {"Multinomial", "f", "dtype sample_size seed"},
    {"NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss", "fif", "ignore_index reduction"},
    {"NonMaxSuppression", "ffiff", "center_point_box"},
    {"Not Where", "b", ""},
    {"OneHot", "nn", "axis"},
    {"Optional", "", "type"},
    {"Pack", "i", "axis bits group_size output_type radix"},
    {"Pad", "*i*i", "mode paddings pads value"},
    {"QLinearConv", "ifiififii", "auto_pad dilations group kernel_shape pads strides"},
    {"QLinearMatMul", "nfnnfnfn", ""},
    {"QuantizeLinear", "nnn", "axis block_size output_dtype precision saturate"},
    {"RMSNormalization SimplifiedLayerNormalization", "ff", "axis epsilon stash_type"},
    {"RNN", "ffffif", "activation_alpha activation_beta activations clip direction hidden_size layout output_sequence"},
    {"RandomNormal", "", "dtype mean scale seed shape"},
    {"RandomNormalLike", "", "dtype mean scale seed"},
    {"RandomUniform", "", "dtype high low seed shape"},
    {"RandomUniformLike", "", "dtype high low seed"},
    {"Range", "nnn", "stash_type"},
    {"ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMean ReduceProd ReduceSum ReduceSumSquare", "ni",
     "axes keepdims noop_with_empty_axes"},
    {"ReduceMax ReduceMin", "*i", "axes keepdims noop_with_empty_axes"},
    {"Reshape", "*i", "allowzero shape"},
    {"Resize", "*ffi",
     "antialias axes coordinate_transformation_mode cubic_coeff_a exclude_outside extrapolation_value "
     "keep_aspect_ratio_policy mode nearest_mode"},
    {"ReverseSequence", "*i", "batch_axis time_axis"},
    {"RoiAlign", "ffi", "coordinate_transformation_mode mode output_height output_width sampling_ratio spatial_scale"},
    {"RotaryEmbedding", "fffi", "interleaved num_heads rotary_embedding_dim"},
    {"STFT", "fifi", "onesided"},
    {"Scale", "f", "scale"},
    {"Scan", "",
     "body directions num_scan_inputs scan_input_axes scan_input_directions scan_output_axes scan_output_directions"},
    {"ScatterElements", "*i", "axis reduction"},
    {"ScatterND", "*i", "reduction"},
    {"Selu", "f", "alpha gamma"},
    {"SequenceEmpty", "", "dtype"},
    {"SequenceInsert", "**i", ""},
    {"SequenceMap", "", "body"},
    {"Shape", "", "end start"},
    {"Shrink", "n", "bias lambd"},
    {"Slice", "*iiii", "axes ends starts"},
    {"Split", "*n", "axis num_outputs split"},
    {"SplitToSequence", "*i", "axis keepdims"},
    {"SwiGLU", "ff", "alpha"},
    {"TensorScatter", "**i", "axis mode"},
    {"TfIdfVectorizer", "i",
     "max_gram_length max_skip_count min_gram_length mode ngram_counts ngram_indexes pool_int64s pool_strings weights"},
    {"Tile", "*nn", ""},
    {"TopK", "ni", "axis k largest sorted"},
    {"Transpose", "", "perm"},
    {"Trilu com.microsoft.Trilu", "*i", "upper"},
    {"Unique", "", "axis sorted"},
    {"Unpack", "ii", "axis bits group_size radix"},
    {"Upsample", "*f", "height_scale mode scales width_scale"},
    {"ai.onnx.ml.ArrayFeatureExtractor", "*i", ""},
    {"ai.onnx.ml.Binarizer", "n", "threshold"},
    {"ai.onnx.ml.CategoryMapper ai.onnx.ml.LabelEncoder", "n",
     "cats_int64s cats_strings classes_strings default_float default_int64 default_string default_tensor keys_floats "
     "keys_int64s keys_strings keys_tensor values_floats values_int64s values_strings values_tensor"},
    {"ai.onnx.ml.FeatureVectorizer", "n", "inputdimensions"},
    {"ai.onnx.ml.Imputer", "n", "imputed_value_floats imputed_value_int64s replaced_value_float replaced_value_int64"},
    {"ai.onnx.ml.LinearClassifier", "n",
     "classlabels_ints classlabels_strings coefficients intercepts multi_class post_transform"},
    {"ai.onnx.ml.LinearRegressor", "n", "coefficients intercepts post_transform targets"},
    {"ai.onnx.ml.Normalizer", "n", "norm"},
    {"ai.onnx.ml.OneHotEncoder", "n", "cats_int64s cats_strings zeros"},
    {"ai.onnx.ml.SVMClassifier", "n",
     "classlabels_ints classlabels_strings coefficients kernel_params kernel_type post_transform prob_a prob_b rho "
     "support_vectors vectors_per_class"},
    {"ai.onnx.ml.SVMRegressor", "n",
     "coefficients kernel_params kernel_type n_supports one_class post_transform rho support_vectors"},
    {"ai.onnx.ml.Scaler", "n", "offset scale"},
    {"ai.onnx.ml.TreeEnsemble", "f",
     "aggregate_function leaf_targetids leaf_weights membership_values n_targets nodes_falseleafs nodes_falsenodeids "
     "nodes_featureids nodes_hitrates nodes_missing_value_tracks_true nodes_modes nodes_splits nodes_trueleafs "
     "nodes_truenodeids post_transform tree_roots"},
    {"ai.onnx.ml.TreeEnsembleClassifier", "n",
     "base_values base_values_as_tensor class_ids class_nodeids class_treeids class_weights class_weights_as_tensor "
     "classlabels_int64s classlabels_strings nodes_falsenodeids nodes_featureids nodes_hitrates "
     "nodes_hitrates_as_tensor nodes_missing_value_tracks_true nodes_modes nodes_nodeids nodes_treeids "
     "nodes_truenodeids nodes_values nodes_values_as_tensor post_transform"},
    {"ai.onnx.ml.TreeEnsembleRegressor", "n",
     "aggregate_function base_values base_values_as_tensor n_targets nodes_falsenodeids nodes_featureids "
     "nodes_hitrates nodes_hitrates_as_tensor nodes_missing_value_tracks_true nodes_modes nodes_nodeids nodes_treeids "
     "nodes_truenodeids nodes_values nodes_values_as_tensor post_transform target_ids target_nodeids target_treeids "
     "target_weights target_weights_as_tensor"},
    {"ai.onnx.ml.ZipMap", "f", "classlabels_int64s classlabels_strings"},
    {"ai.onnx.preview.FlexAttention", "fff", "prob_mod scale score_mod softmax_precision"},
    {"ai.onnx.preview.training.Adagrad", "fi", "decay_factor epsilon norm_coefficient"},
    {"ai.onnx.preview.training.Adam", "fi", "alpha beta epsilon norm_coefficient norm_coefficient_post"},
    {"ai.onnx.preview.training.Momentum", "fi", "alpha beta mode norm_coefficient"},
    {"com.microsoft.Attention", "fffiff",
     "do_rotary mask_filter_value num_heads past_present_share_buffer qkv_hidden_sizes rotary_embedding_dim scale "
     "unidirectional"},
    {"com.microsoft.BiasAdd com.microsoft.BiasGelu com.microsoft.BiasSplitGelu com.microsoft.FastGelu "
     "com.microsoft.Gelu com.microsoft.GemmFastGelu com.microsoft.Inverse",
     "fff", ""},
    {"com.microsoft.CDist", "ff", "metric"},
    {"com.microsoft.CausalConvWithState", "ffff", "activation ndim"},
    {"com.microsoft.ConvTransposeWithDynamicPads", "ffif",
     "auto_pad dilations group kernel_shape output_padding strides"},
    {"com.microsoft.CropAndResize", "ffii", "extrapolation_value mode"},
    {"com.microsoft.DequantizeLinear com.microsoft.QuantizeLinear", "nnn", "axis"},
    {"com.microsoft.DynamicQuantizeLSTM", "fiififfffifi",
     "activation_alpha activation_beta activations clip direction hidden_size input_forget"},
    {"com.microsoft.DynamicQuantizeMatMul", "fifif", ""},
    {"com.microsoft.EmbedLayerNormalization", "iifffffii", "epsilon mask_index_type"},
    {"com.microsoft.ExpandDims com.microsoft.GatherND", "*i", ""},
    {"com.microsoft.FusedConv", "ffff",
     "activation activation_params auto_pad dilations group kernel_shape pads strides"},
    {"com.microsoft.FusedGemm", "fff",
     "activation activation_alpha activation_beta activation_gamma alpha beta transA transB"},
    {"com.microsoft.FusedMatMul", "ff", "alpha transA transB transBatchA transBatchB"},
    {"com.microsoft.GatherBlockQuantized", "iifi", "bits block_size gather_axis quantize_axis"},
    {"com.microsoft.GroupNorm com.microsoft.SkipGroupNorm", "fffff", "activation channels_last epsilon groups"},
    {"com.microsoft.GroupQueryAttention", "fff**iiffiff",
     "causal do_rotary k_norm_epsilon k_quant_type kv_cache_bit_width kv_num_heads local_window_size num_heads "
     "q_norm_epsilon qk_norm_epsilon qk_output rotary_interleaved scale sliding_window_cache smooth_softmax softcap "
     "v_quant_type"},
    {"com.microsoft.LinearAttention", "ffffff", "chunk_size kv_num_heads q_num_heads scale update_rule"},
    {"com.microsoft.MatMulBnb4", "fif", "K N block_size quant_type training_mode transB"},
    {"com.microsoft.MatMulInteger16", "ii", ""},
    {"com.microsoft.MatMulIntegerToFloat", "iiffiif", ""},
    {"com.microsoft.MatMulNBits", "fifnif", "K N accuracy_level bits block_size weight_prepacked"},
    {"com.microsoft.MoE", "ffffffff",
     "activation_alpha activation_beta activation_type k normalize_routing_weights swiglu_fusion swiglu_limit "
     "use_sparse_mixer"},
    {"com.microsoft.MultiHeadAttention", "ffffifff", "mask_filter_value num_heads scale unidirectional"},
    {"com.microsoft.NhwcConv", "fff", "auto_pad dilations group kernel_shape pads strides"},
    {"com.microsoft.NhwcMaxPool", "n", "auto_pad ceil_mode dilations kernel_shape pads strides"},
    {"com.microsoft.Pad", "*i", "mode"},
    {"com.microsoft.QAttention", "iifffiiif",
     "do_rotary mask_filter_value num_heads past_present_share_buffer scale unidirectional"},
    {"com.microsoft.QEmbedLayerNormalization", "iiiiiiiifffffiiiii", "epsilon"},
    {"com.microsoft.QGemm", "ifiifiifi", "alpha transA transB"},
    {"com.microsoft.QLinearAdd com.microsoft.QLinearMul", "ifiififi", ""},
    {"com.microsoft.QLinearAveragePool", "ififi",
     "auto_pad ceil_mode channels_last count_include_pad kernel_shape pads strides"},
    {"com.microsoft.QLinearConcat", "fi", "axis"},
    {"com.microsoft.QLinearConv", "ifiififii", "auto_pad channels_last dilations group kernel_shape pads strides"},
    {"com.microsoft.QLinearGlobalAveragePool", "ififi", "channels_last"},
    {"com.microsoft.QLinearLeakyRelu", "ififi", "alpha"},
    {"com.microsoft.QLinearSigmoid", "ififi", ""},
    {"com.microsoft.QLinearSoftmax", "ififi", "axis opset"},
    {"com.microsoft.QLinearWhere", "bifiififi", ""},
    {"com.microsoft.QMoE", "ffiffiffiffiii",
     "activation_alpha activation_beta activation_type block_size expert_weight_bits k normalize_routing_weights "
     "swiglu_fusion swiglu_limit use_sparse_mixer"},
    {"com.microsoft.QuickGelu", "f", "alpha"},
    {"com.microsoft.Range", "nnn", ""},
    {"com.microsoft.RotaryEmbedding", "fiff", "interleaved is_packed_batching num_heads rotary_embedding_dim scale"},
    {"com.microsoft.SkipLayerNormalization com.microsoft.SkipSimplifiedLayerNormalization", "fffff", "epsilon"},
    {"com.microsoft.TransposeMatMul", "ff", "alpha transA transB"},
    {"com.microsoft.UnfoldTensor", "", "dim size step"},
};

bool has_word(std::string_view words, std::string_view word) {
  for (size_t at = words.find(word); !word.empty() && at != std::string_view::npos; at = words.find(word, at + 1)) {
    const size_t end = at + word.size();
    if ((at == 0 || words[at - 1] == ' ') && (end == words.size() || words[end] == ' ')) return true;
  }
  return false;
}

/// An operator that is not listed has no attributes.
Schema schema_of(std::string_view operator_name) {
  for (const Schema& schema : kSchemas) {
    if (has_word(schema.operators, operator_name)) return schema;
  }
  return {};
}

/// What an input of this kind must hold, if `dtype` is not that.
std::string_view unmet(char kind, DType dtype) {
  if (is_small(dtype)) return {};  // the few operators that take these check them
  if (kind == 'f' && !is_float(dtype)) return "floats";
  if (kind == 'i' && !is_integer(dtype)) return "integers";
  if (kind == 'n' && dtype == DType::kBool) return "numbers";
  return kind == 'b' && dtype != DType::kBool ? "booleans" : "";
}

}  // namespace

void check_attributes(const NodeDef& node) {
  if (node.attributes.empty()) return;
  const std::string_view known = schema_of(node.operator_name()).attributes;
  if (known == "*") return;
  for (const Attribute& attribute : node.attributes) {
    // ONNX keeps the first kind for tools' own use. The second was a hint, up to opset 5.
    if (attribute.name.starts_with("__") || attribute.name == "consumed_inputs") continue;
    require<ModelError>(has_word(known, attribute.name), "the operator has no attribute {:?}; it has {}",
                        attribute.name, known.empty() ? "none" : known);
    require<ModelError>(std::ranges::count(node.attributes, attribute.name, &Attribute::name) == 1,
                        "the attribute {:?} is given twice", attribute.name);
  }
}

void check_input_kinds(std::string_view operator_name, const Items& inputs) {
  const Schema schema = schema_of(operator_name);
  for (size_t index = 0; index < std::min(schema.inputs.size(), inputs.size()); ++index) {
    const auto* value = std::get_if<Value>(&inputs[index]);
    const std::string_view wanted = value ? unmet(schema.inputs[index], value->dtype()) : "";
    if (!wanted.empty()) fail<ModelError>("input {} is {}, but must hold {}", index, value->type(), wanted);
  }
}

}  // namespace pumice::onnx

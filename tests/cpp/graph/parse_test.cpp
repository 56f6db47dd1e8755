// The printed form of the IR reads back as it was.
#include "graph/parse.hpp"

#include <gtest/gtest.h>

#include <set>

#include "graph/print.hpp"
#include "pumice/errors.hpp"

namespace pumice {
namespace {

constexpr std::string_view kEverything = R"ir(function "main"("x", "a \"name\"\n\x80\u200bé") -> ("y", "z")
  symbols 2
  let c0 = broadcast(s0, n1)
  let c1 = choose(1 <= n1, n1, c0+1)
  assume s0 <= 512
  assume floordiv(s0+1,2) == max(3,n1)
  assume n1 broadcasts to c0
  %0 = parameter() : f32[s0,4]  # "x"
  %1 = parameter() : i64[1]
  %2 = constant{0.1, -0, inf, nan}() : f32[4]
  %3 = constant{...}() : f16[4,4]
  %4 = constant{18446744073709551615, 0}() : u64[2]
  %5 = constant{-9223372036854775808}() : i64[]
  %6 = constant{0.1}() : f64[]
  %7 = constant{-inf, 57344}() : f8e5m2[2]
  %8 = constant() : bool[0]
  %9 = dequantize{code=u4, codes=u8[8]{1, 2, 3, 4, 5, 6, 7, 8}, scaling={block=[1,4], scales=f16[4]{0.5, 1, 2, 4}, zero_points=u8[]{8}}}() : f32[4,4]
  %10 = read_sizes{first_symbol=2, may_be_negative=true}(%1) : i64[1]
  %11 = sizes{-1*s0+2*s0*n1-3, min(c1,v2)}() : i64[2]
  %12 = iota() : i32[s0]
  %13 = seed() : u32[4]
  %14 = matmul(%0, %9) : f32[s0,4]
  %15 = reshape(%14) : f32[1,s0,4]
  %16 = transpose{permutation=[0,2,1]}(%15) : f32[1,4,s0]
  %17 = broadcast(%16) : f32[3,4,s0]
  %18 = stretch{axis=2, size=c0}(%17) : f32[3,4,c0]
  %19 = slice{ranges=[{start=s0-1, count=s0, step=-1}, {count=4}]}(%0) : f32[s0,4]
  %20 = constant{1e-10}() : f32[]
  %21 = pad{before=[n1,0], after=[0,2]}(%19, %20) : f32[s0+n1,6]
  %22 = concat{axis=0}(%0, %14) : f32[2*s0,4]
  %23 = gather{axis=0, bounds=clamped}(%22, %12) : f32[s0,4]
  %24 = scatter{axis=0}(%12, %12, %12) : i32[s0]
  %25 = scan{function=max, axis=0}(%24, %12) : i32[s0]
  %26 = reshape(%13) : u32[4,1]
  %27 = sort{limit=2}(%26) : i32[2]
  %28 = reduce{function=add, axes=[0,1]}(%23) : f32[1,1]
  %29 = constant{...}() : f32[3,2,8]
  %30 = convolution{window=[{size=3, stride=2, pad_before=1, pad_after=1}], groups=2}(%15, %29) : f32[1,floordiv(s0+1,2),8]
  %31 = pool{function=add, window=[{size=2, dilation=2, pad_after=2}]}(%15) : f32[1,s0,4]
  %32 = attention{scale=0.125, zero_nan_rows=true, softcap=30, offset=n1, keys_after=0}(%15, %31, %31) : f32[1,s0,4]
  %33 = cast(%20) : bool[]
  %34 = while(%33, %0) : bool[], f32[s0,4]
  {
    assume 2 <= s0
    %0 = parameter() : bool[]
    %1 = parameter() : f32[s0,4]
    %2 = if(%0, %1) : f32[s0,4]  # "branch"
    {
      %0 = parameter() : f32[s0,4]
      return %0
    }
    {
      %0 = parameter() : f32[s0,4]
      %1 = tanh(%0) : f32[s0,4]
      return %1
    }
    return %0, %2
  }
  %35 = reshape(%0) : f32[1,1,s0]
  %36 = constant{3}() : i32[]
  %37 = suppress{limit=min(3,s0)}(%15, %35, %36, %20) : i32[1,1,min(3,s0)]
  %38 = constant{...}() : u32[3,4]
  %39 = constant{0, 0}() : i32[1,2]
  %40 = forest{function=max, depth=1}(%26, %38, %39, %28) : f32[4,1,1]
  %41 = constant{0.5, 1, 2}() : f32[3]
  %42 = reshape(%41) : f32[1,3]
  %43 = reshape(%41) : f32[1,1,3]
  %44 = reshape(%28) : f32[1,1,1]
  %45 = recurrence{gates=3, resets_product=true}(%43, %42, %41, %44) : f32[2,1,1]
  %46 = attention_matmul{scale=0.5, columns_after=0}(%28, %28, %28, %28, %28) : f32[1,1]
  return %34.1, %32
)ir";

void collect_kinds(const Graph& graph, std::set<size_t>& kinds) {
  for (const Node& node : graph.nodes) {
    kinds.insert(node.primitive.index());
    for (const Graph& region : node.regions) collect_kinds(region, kinds);
  }
}

TEST(Parse, EveryPrimitiveSizeAndGuardReadsBack) {
  const Function function = parse_function(kEverything);
  EXPECT_EQ(to_string(function), kEverything);
  std::set<size_t> kinds;
  collect_kinds(function.body, kinds);
  kinds.insert(Primitive(op::Callback{}).index());  // whose function no text can hold
  EXPECT_EQ(kinds.size(), std::variant_size_v<Primitive>);

  EXPECT_EQ(function.parameter_names[1], "a \"name\"\n\x80\u200bé");
  EXPECT_EQ(function.body.nodes[2].as<op::Constant>()->value[0].real(), 0.1F);
  const op::Attention expected{
      .scale = 0.125, .zero_nan_rows = true, .softcap = 30, .offset = Size::symbol_from_zero(1), .keys_after = 0};
  EXPECT_TRUE(*function.body.nodes[32].as<op::Attention>() == expected);
  EXPECT_EQ(function.body.nodes[11].as<op::Sizes>()->values[0].evaluate(std::array<int64_t, 2>{5, 7}), 62);
}

TEST(Parse, ElidedElementsHaveADefinedFilling) {
  const Graph graph =
      parse_graph("%a = constant{...}() : i8[9]  // a comment\n %b = constant{...}() : bool[3]\n return %a");
  EXPECT_EQ(graph.nodes[0].as<op::Constant>()->value.integers(), (std::vector<int64_t>{1, 2, 3, 4, 5, 6, 7, 1, 2}));
  EXPECT_EQ(graph.nodes[1].as<op::Constant>()->value.integers(), (std::vector<int64_t>{1, 0, 1}));
}

TEST(Parse, AFaultIsNamedWithItsLine) {
  const std::vector<std::pair<std::string, std::string>> faults = {
      {"%y = neg(%z) : f32[2]", "%z is not defined"},
      {"%y = neg(%x.1) : f32[2]", "%x has no result 1"},
      {"%y = neg(%x) : f32[3]", "the node gives f32[2]"},
      {"%y = negate(%x) : f32[2]", "negate is no primitive"},
      {"%y = concat{along=0}(%x) : f32[2]", "no attribute named along"},
      {"%y = neg(%x) : f31[2]", "f31 is no element type"},
      {"%y = neg(%x) : f32[c0]", "c0 is no symbol"},
      {"%y = neg(%x)", "expected a line with ':'"},
      {"%x = neg(%x) : f32[2]", "%x is defined twice"},
  };
  for (const auto& [line, words] : faults) {
    try {
      parse_graph("%x = parameter() : f32[2]\n" + line + "\nreturn %x");
      ADD_FAILURE() << line;
    } catch (const ModelError& error) {
      const std::string message = error.what();
      EXPECT_TRUE(message.starts_with("line 2: ") && message.find(words) != std::string::npos) << message;
    }
  }
}

TEST(Parse, ATextThatIsCutShortIsRefused) {
  const size_t last_result = kEverything.rfind('%');
  for (size_t size = 0; size < last_result; size += 7)
    EXPECT_THROW(parse_function(kEverything.substr(0, size)), ModelError) << size;
}

}  // namespace
}  // namespace pumice

package org.pumice;

import static java.nio.charset.StandardCharsets.UTF_8;

import java.nio.ByteBuffer;
import java.util.Arrays;
import java.util.Map;

/** Small models, as StableHLO text. */
final class Models {
  static final String DOUBLE =
      """
      func.func @main(%x: tensor<?xf32>) -> (tensor<?xf32> {pumice.name = "y"}) {
        %0 = stablehlo.add %x, %x : tensor<?xf32>
        return %0 : tensor<?xf32>
      }
      """;

  /** With "after" kept as "before", it gives the sum of all that it has seen. */
  static final String SUM =
      """
      func.func @main(%x: tensor<2xf32>, %before: tensor<2xf32>)
          -> (tensor<2xf32> {pumice.name = "total"}, tensor<2xf32> {pumice.name = "after"}) {
        %0 = stablehlo.add %x, %before : tensor<2xf32>
        return %0, %0 : tensor<2xf32>, tensor<2xf32>
      }
      """;

  /** Squares a matrix as many times as it is told to. */
  static final String LOOP =
      """
      func.func @main(%x: tensor<64x64xf32>, %turns: tensor<i32>)
          -> (tensor<64x64xf32> {pumice.name = "y"}) {
        %zero = stablehlo.constant dense<0> : tensor<i32>
        %one = stablehlo.constant dense<1> : tensor<i32>
        %0:2 = stablehlo.while(%i = %zero, %m = %x) : tensor<i32>, tensor<64x64xf32>
        cond {
          %more = stablehlo.compare LT, %i, %turns : (tensor<i32>, tensor<i32>) -> tensor<i1>
          stablehlo.return %more : tensor<i1>
        } do {
          %next = stablehlo.add %i, %one : tensor<i32>
          %square = stablehlo.dot %m, %m
              : (tensor<64x64xf32>, tensor<64x64xf32>) -> tensor<64x64xf32>
          stablehlo.return %next, %square : tensor<i32>, tensor<64x64xf32>
        }
        return %0#1 : tensor<64x64xf32>
      }
      """;

  private Models() {}

  static LoadOptions on(String device) {
    return LoadOptions.defaults().withDevice(device);
  }

  static Model load(String text, LoadOptions options) {
    return Model.load(ByteBuffer.wrap(text.getBytes(UTF_8)), options);
  }

  static Model load(String text, String device) {
    return load(text, on(device));
  }

  static Model loadSum(String device) {
    return load(SUM, on(device).withState("after", "before"));
  }

  static Map<String, Tensor> input(float... values) {
    return Map.of("x", Tensor.of(values, values.length));
  }

  static float[] call(Model model, float... values) {
    return model.run(input(values)).values().iterator().next().toFloatArray();
  }

  /** For LOOP. A matrix of 1/64 is its own square. */
  static Map<String, Tensor> turns(int count) {
    float[] matrix = new float[64 * 64];
    Arrays.fill(matrix, 1f / 64);
    return Map.of("x", Tensor.of(matrix, 64, 64), "turns", Tensor.of(new int[] {count}));
  }
}

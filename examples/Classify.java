import java.nio.file.Path;
import java.util.Map;
import org.pumice.LoadOptions;
import org.pumice.Model;
import org.pumice.PumiceException;
import org.pumice.Tensor;

/** Reads a digit: {@code java -cp pumice.jar examples/Classify.java [MODEL [DEVICE]]}. */
public final class Classify {
  /** A handwritten 7, from 0 for paper to 16 for ink. */
  private static final float[] DRAWING = {
    0, 0, 10, 16, 16, 16, 12, 0,
    0, 0, 6, 8, 8, 15, 8, 0,
    0, 0, 0, 0, 4, 15, 1, 0,
    0, 0, 4, 8, 14, 14, 8, 0,
    0, 0, 8, 15, 15, 8, 3, 0,
    0, 0, 0, 12, 8, 0, 0, 0,
    0, 0, 4, 15, 1, 0, 0, 0,
    0, 0, 10, 10, 0, 0, 0, 0,
  };

  private Classify() {}

  /** Takes the model's file and a device, or neither. */
  public static void main(String[] arguments) {
    Path file = Path.of(arguments.length > 0 ? arguments[0] : "examples/digits/model.onnx");
    LoadOptions options = LoadOptions.defaults();
    if (arguments.length > 1) {
      options = options.withDevice(arguments[1]);
    }
    try (Model model = Model.load(file, options)) {
      Map<String, Tensor> outputs = model.run(Map.of("images", Tensor.of(DRAWING, 1, 8, 8)));
      int digit = outputs.get("digit").toIntArray()[0];
      float probability = outputs.get("probabilities").toFloatArray()[digit];
      System.out.printf("%d, with probability %.2f%n", digit, probability);
    } catch (PumiceException error) {
      System.err.println(error.getMessage());
      System.exit(1);
    }
  }
}

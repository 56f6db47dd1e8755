package org.pumice;

import static java.nio.charset.StandardCharsets.UTF_8;
import static java.util.stream.Collectors.joining;
import static org.pumice.NativeText.printable;
import static org.pumice.NativeText.quote;

import java.io.IOException;
import java.io.InputStream;
import java.nio.file.InvalidPathException;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.Comparator;
import java.util.HashMap;
import java.util.Iterator;
import java.util.List;
import java.util.Map;
import java.util.stream.IntStream;

/** The program that {@code java -jar} starts in a jar from {@code pumice compile --emit jar}. */
final class Launcher {
  private static final String USAGE =
      """
      Usage: java -jar MODEL.jar [OPTIONS]
        --input [NAME=]FILE.npy  An input, by name or in the model's order. May be repeated
        --output FILE.npz        Writes the results under their names
        --device URI             Such as vulkan://0 or cpu. By default the best one
        --function NAME          Calls this function, and not the first
        --help                   Lists these, and the model's inputs and outputs\
      """;
  private static final int SHOWN_ELEMENTS = 20;

  private final List<String> inputs = new ArrayList<>();
  private LoadOptions options = LoadOptions.defaults();
  private String function;
  private Path output;
  private boolean wantsHelp;

  private Launcher(List<String> arguments) {
    for (Iterator<String> words = arguments.iterator(); words.hasNext(); ) {
      String word = words.next();
      switch (word) {
        case "--input", "-i" -> inputs.add(valueOf(word, words));
        case "--output", "-o" -> output = Path.of(valueOf(word, words));
        case "--device" -> options = options.withDevice(valueOf(word, words));
        case "--function" -> function = valueOf(word, words);
        case "--help", "-h" -> wantsHelp = true;
        default -> throw new InputException(quote(word) + " is no option; --help lists them");
      }
    }
    if (output != null && !output.toString().endsWith(".npz")) {
      throw new InputException(
          "the output is a .npz file, so " + quote(output) + " must end in .npz");
    }
  }

  public static void main(String[] arguments) throws IOException {
    try {
      new Launcher(List.of(arguments)).launch();
    } catch (PumiceException | InvalidPathException | UnsatisfiedLinkError error) {
      System.err.println("Error: " + printable(error.getMessage()));
      System.exit(1);
    }
  }

  private static String valueOf(String option, Iterator<String> words) {
    if (!words.hasNext()) {
      throw new InputException(option + " needs a value");
    }
    return words.next();
  }

  private void launch() throws IOException {
    String name;
    try (InputStream main = Launcher.class.getResourceAsStream("/" + Model.BUNDLED + "main")) {
      name = new String(main.readAllBytes(), UTF_8).replaceFirst("\\.pumice$", "");
    }
    try (Model whole = Model.loadBundled(name, options);
        Model model = function == null ? whole : whole.function(function)) {
      if (wantsHelp || inputs.isEmpty() && !model.inputs().isEmpty()) {
        describe(name, model);
        return;
      }
      Map<String, Tensor> results = model.run(readInputs(model.inputs()));
      if (output != null) {
        NumpyFiles.write(output, results);
      }
      results.forEach(Launcher::show);
    }
  }

  private static void describe(String name, Model model) {
    System.out.println(USAGE);
    System.out.println();
    System.out.println(printable("Model      " + name));
    System.out.println(printable("Functions  " + String.join(", ", model.functions())));
    model.inputs().forEach(input -> System.out.println(printable("Input      " + input)));
    model.outputs().forEach(result -> System.out.println(printable("Output     " + result)));
  }

  /** Files that have no name go in order to the inputs that are not named. */
  private Map<String, Tensor> readInputs(List<TensorInfo> declared) {
    Map<String, Tensor> tensors = new HashMap<>();
    List<String> unnamed = new ArrayList<>();
    for (String word : inputs) {
      TensorInfo named =
          declared.stream()
              .filter(input -> word.startsWith(input.name() + "="))
              .max(Comparator.comparingInt(input -> input.name().length()))
              .orElse(null);
      if (named == null) {
        unnamed.add(word);
      } else if (tensors.put(named.name(), read(word.substring(named.name().length() + 1), named))
          != null) {
        throw new InputException("the input " + quote(named.name()) + " is given twice");
      }
    }
    for (String file : unnamed) {
      TensorInfo next =
          declared.stream()
              .filter(input -> !tensors.containsKey(input.name()))
              .findFirst()
              .orElseThrow(
                  () -> new InputException("the model has no input left for " + quote(file)));
      tensors.put(next.name(), read(file, next));
    }
    return tensors;
  }

  private static Tensor read(String file, TensorInfo input) {
    Tensor tensor = NumpyFiles.read(Path.of(file));
    try {
      return tensor.to(input.dataType());
    } catch (InputException error) {
      throw new InputException("in " + quote(file) + ", " + error.getMessage());
    }
  }

  private static void show(String name, Tensor tensor) {
    System.out.println(printable(name) + ": " + tensor);
    if (tensor.dataType().kind != DataType.Kind.OPAQUE) {
      String end = tensor.count() > SHOWN_ELEMENTS ? ", ...]" : "]";
      IntStream shown = IntStream.range(0, Math.min(tensor.count(), SHOWN_ELEMENTS));
      System.out.println(
          shown.mapToObj(tensor.elements()::text).collect(joining(", ", "  [", end)));
    }
  }
}

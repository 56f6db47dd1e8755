// Reads a digit with a module file, through the C interface.
#include <pumice/pumice.h>
#include <stdio.h>

#include "drawing.h"

static void print_message(void* stream, pumice_log_level level, const char* message) {
  fprintf(stream, "%s: %s\n", level == PUMICE_LOG_WARNING ? "warning" : "debug", message);
}

int main(int count, char** words) {
  if (count < 2 || count > 3) {
    fprintf(stderr, "usage: %s MODULE [DEVICE]\n", words[0]);
    return 2;
  }
  pumice_set_log_callback(print_message, stderr, PUMICE_LOG_WARNING);

  const int64_t shape[] = {1, 8, 8};
  const pumice_input image = {.name = "images", .tensor = {PUMICE_F32, 3, shape, kDrawing, sizeof kDrawing}};
  pumice_device* device = NULL;
  pumice_options* options = NULL;
  pumice_model* model = NULL;
  pumice_array* outputs[2] = {NULL, NULL};
  int64_t digit = 0;
  float probabilities[10];

  // PUMICE_OK is 0, so the first failure ends the chain.
  const int failed = pumice_device_open(count == 3 ? words[2] : NULL, &device) ||
                     pumice_options_create(&options) || pumice_options_set_device(options, device) ||
                     pumice_model_load(words[1], options, &model) ||
                     pumice_model_run(model, &image, 1, outputs, 2, NULL) ||
                     pumice_array_read(outputs[0], PUMICE_I64, &digit, sizeof digit) ||
                     pumice_array_read(outputs[1], PUMICE_F32, probabilities, sizeof probabilities);
  if (failed) {
    fprintf(stderr, "%s\n", pumice_last_error());
  } else {
    printf("%d, with probability %.2f\n", (int)digit, probabilities[digit]);
  }

  pumice_array_release(outputs[0]);
  pumice_array_release(outputs[1]);
  pumice_model_release(model);
  pumice_options_release(options);
  pumice_device_release(device);
  return failed;
}

// Reads a digit with a model that is linked into the program, and so opens no model file.
#include <stdio.h>

#include "digits.h"  // written by `pumice compile --emit obj`
#include "drawing.h"

int main(void) {
  const int64_t shape[] = {1, 8, 8};
  const pumice_input image = {.name = "images", .tensor = {PUMICE_F32, 3, shape, kDrawing, sizeof kDrawing}};
  pumice_model* model = NULL;
  pumice_array* outputs[2] = {NULL, NULL};
  int64_t digit = 0;
  float probabilities[10];

  const int failed = digits_load(NULL, &model) || pumice_model_run(model, &image, 1, outputs, 2, NULL) ||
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
  return failed;
}

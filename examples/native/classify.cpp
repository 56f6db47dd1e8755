// Reads a digit with a module file, through the C++ interface.
#include <iomanip>
#include <iostream>
#include <pumice/pumice.hpp>

#include "drawing.h"

int main(int count, char** words) try {
  if (count < 2 || count > 3) {
    std::cerr << "usage: " << words[0] << " MODULE [DEVICE]\n";
    return 2;
  }
  const pumice::Device device = count == 3 ? pumice::get_device(words[2]) : pumice::get_first_device();
  const pumice::Model model = pumice::load(words[1], {.device = device});

  const pumice::HostView image(std::span<const float>(kDrawing), {1, 8, 8});
  const pumice::Outputs outputs = model.run({{"images", image}});
  const int64_t digit = outputs.at("digit").to_vector<int64_t>().at(0);
  const float probability = outputs.at("probabilities").to_vector<float>().at(digit);
  std::cout << digit << ", with probability " << std::fixed << std::setprecision(2) << probability << "\n";
} catch (const pumice::Error& error) {
  std::cerr << error.what() << "\n";
  return 1;
}

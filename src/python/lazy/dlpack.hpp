// Reads and makes PyTorch's tensors through DLPack's C exchange interface, which needs no link to PyTorch.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "pumice/dtype.hpp"

namespace pumice::python::lazy {

namespace nb = nanobind;

/// There is one of these for each torch.dtype, and it lives for ever.
struct ElementType {
  nb::object dtype;
  nb::dlpack::dtype code;
  std::optional<DType> native;  ///< Tensors of the other types stay on the host.

  int64_t bytes() const { return code.bits * code.lanes / 8; }
};

/// A tensor's metadata, borrowed for as long as the tensor stays as it is.
struct TensorView {
  enum class Place : uint8_t { kHost, kDevice, kElsewhere };

  Place place = Place::kElsewhere;  ///< Also of a tensor that DLPack cannot describe, which has nothing else here.
  const ElementType* type = nullptr;
  std::span<const int64_t> shape;
  std::span<const int64_t> strides;
  uint64_t address = 0;  ///< Of the first element. It may be 0 if there is none.
};

struct Layout {
  const ElementType* type = nullptr;
  std::vector<int64_t> shape;
  std::vector<int64_t> strides;

  bool describes(const TensorView& view) const;
};

int64_t element_count(std::span<const int64_t> shape);
/// Whether the elements neither overlap nor have gaps between them.
bool is_dense(std::span<const int64_t> shape, std::span<const int64_t> strides);

/// `tensor_class` is torch.Tensor. `samples` has a tensor of each type, with its DType or None.
void connect_to_pytorch(nb::handle tensor_class, const nb::list& samples);

/// Throws UnsupportedError for a type that had no sample.
const ElementType& element_type(nb::handle dtype);
bool is_tensor(nb::handle object);
TensorView view_of(nb::handle tensor);

/// A tensor on the device, with a new storage that starts at `address`. The storage keeps `owner`, and drops it with
/// the GIL held.
nb::object make_tensor(const Layout& layout, uint64_t address, std::shared_ptr<void> owner);

}  // namespace pumice::python::lazy

// pumice._lazy: what the PyTorch device does for every operator and every graph.
#pragma once

namespace pumice::python::lazy {

void bind();

}  // namespace pumice::python::lazy

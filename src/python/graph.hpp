// pumice._graph: the builder, the operators and the composites. python/pumice/_graph.pyi declares their types.
#pragma once

namespace pumice::python {

/// Makes the module. `_native.DType` and `_native.Source` must be bound already.
void bind_graph();

}  // namespace pumice::python

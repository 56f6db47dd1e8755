"""What a worker of `multiprocessing` finds as `onnxruntime`. It inherits the search path, but no module."""

import pumice.ort

pumice.ort.install()

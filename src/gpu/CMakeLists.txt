pumice_layer(gpu pumice_plan pumice_hal third_party::spirv)

pumice_layer(pjrt pumice_model)

pumice_layer(generate pumice_model)

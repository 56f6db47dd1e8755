pumice_layer(graph pumice_base)

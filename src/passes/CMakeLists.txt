pumice_layer(passes pumice_graph)

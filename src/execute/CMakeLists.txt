pumice_layer(execute pumice_compile)

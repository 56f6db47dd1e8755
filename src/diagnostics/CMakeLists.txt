pumice_layer(diagnostics pumice_model third_party::json)

"""Times Pumice beside its peers on a suite of models. `./dev bench --help` lists the options."""

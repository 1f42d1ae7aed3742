"""One module for each family of models, which it registers. All are imported with `surefoot.models`."""

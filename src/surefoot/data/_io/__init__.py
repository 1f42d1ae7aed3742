"""Reading and writing the files that datasets are made of."""

"""Running a model on lanes, devices, ranks and pipeline stages, without changing the model."""

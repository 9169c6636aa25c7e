"""Works out from their use which models, loaders and optimizers make up a training."""

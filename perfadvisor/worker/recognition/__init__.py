"""Works out which models, loaders and optimizers make up a training, from how they are used."""

"""Classification heads on frozen features: their solvers and the hyperparameter search."""

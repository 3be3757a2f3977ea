"""Looking inside: activations, plots, and the plan of a run."""

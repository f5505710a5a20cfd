"""Each op in plain MLX. These define the results, and run wherever no kernel does."""

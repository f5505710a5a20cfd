"""Apple GPU kernels. Internal to Quickset."""

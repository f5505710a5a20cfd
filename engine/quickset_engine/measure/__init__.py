"""The facts behind `quickset bench` and `quickset doctor`."""

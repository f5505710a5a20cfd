"""`quickset bench`: races speculation off, as a chain and as a tree, and audits the numerics."""

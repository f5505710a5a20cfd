"""Plans what to load and what that costs, and then carries the plan out."""

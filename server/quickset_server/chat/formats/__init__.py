"""The form of a tool call as data, and what works from that: a writer, a reader and a grammar."""

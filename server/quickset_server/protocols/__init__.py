"""Each protocol, as a translation to one request and from one stream of events."""

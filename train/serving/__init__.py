"""A stored model that is loaded only to answer or to label, for `podtune generate`."""

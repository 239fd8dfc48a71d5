"""One device's share of a lookup and of an update, by platform."""

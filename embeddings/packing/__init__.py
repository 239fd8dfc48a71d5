"""Turns a batch's ids, on the host, into buffers of fixed size."""

"""Runs made-up workloads on the devices present, to check the engines and to time them."""

"""The job behind `tpurec train`."""

"""Collections that look like TorchRec's."""

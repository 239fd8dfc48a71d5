"""Covers with the signatures of `torchrec.distributed`, so that its scripts keep theirs."""

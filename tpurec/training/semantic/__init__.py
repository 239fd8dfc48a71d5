"""The next-item job with `--model semantic`, which ties `tpurec.generative` to a log of events.

`data` gets the items' `vectors` and makes their ids, before torch loads. `task` trains the decoder.
"""

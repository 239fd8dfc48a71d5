"""The files of `tpurec plan`.

Table lists and topologies come in as JSON, YAML or CSV, and a plan goes out as a web page. The
dialects of delimited text are worked out here for the training job too.
"""

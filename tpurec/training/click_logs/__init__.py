"""The data of one job.

The settings come in, with files or a log in memory. Training, validation and test rows go out.
"""

"""The tensorcore and host engines, in which the devices' main cores pool and update.

One stack's ids come in, and are bucketized by owner. Pooled rows go out, after two all-to-alls.
"""

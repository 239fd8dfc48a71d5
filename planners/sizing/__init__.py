"""The arrays that a plan implies.

Placements come in. Out go the stacks that the engines allocate, and the expected sizes of their
buffers.
"""

"""The plain data of planning.

`Table`, `Topology` and `Constraint` are what comes in to the planner, and `Plan`, with a
`Placement` for each table, is what goes out. The limits of buffers and of SparseCore bind both.
"""

"""The command line.

Flags come in, and become calls of the planner, the job and the exporters. Text or JSON goes out.
Start at `main.app`.
"""

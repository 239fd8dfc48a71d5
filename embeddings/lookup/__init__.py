"""One collection's lookup and update, over all its stacks.

A plan, checked ids and the stacks' arrays come in. The query's result goes out, or, given its
gradient, the updated arrays.
"""

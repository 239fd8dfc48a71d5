"""Runs, with fixed shapes, a graph whose sizes differ from call to call.

Each such size gets a capacity (`capacities`), and each tensor an array with that much room
(`arrays`). An operator runs on those arrays by its rule (`rules`), for which `labels` says how its
axes correspond. Capture turns other operators into those that have a rule (`rewrites`).
"""

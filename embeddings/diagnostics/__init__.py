"""Checks and measures the engines: at first use, and for `selftest`, `calibrate` and `--verify`.

Devices or a plan come in. Verdicts, timings and the compiler's figures go out.
"""

"""Decides where each table lives, and how large every array is. Plain Python and numpy."""

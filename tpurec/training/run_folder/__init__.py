"""What a run keeps in `--out`.

Its config, progress and model come in, and go out as run.json, checkpoints and curves.
"""

"""The job behind `tpurec train` and `tpurec predict`.

`JobSettings` and files of clicks come in. Scores and a run's folder go out. Start at `job.run_job`.
"""

"""The job behind `tpurec train` and `tpurec predict`.

`JobSettings` and files of clicks come in. Scores and a run's folder go out. Start at `job.run_job`.
Each of these imports only those before it: `notes`, `inputs/`, `settings`, `splits`, `model/`,
`scoring/`, `run_folder/`, `loop/`, and then the entry points `job`, `runs`, `prediction`, `on_ray`.
"""

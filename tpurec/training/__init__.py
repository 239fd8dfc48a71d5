"""The job behind `tpurec train`, `tpurec predict` and `tpurec recommend`.

`JobSettings` and files of clicks or events come in. Scores and a run's folder go out. Start at
`job.run_job`. Each of these imports only those before it: `notes`, `inputs/`, `settings`, `splits`,
`model/`, `scoring/`, `run_folder/`, `loop/`, the tasks `ranking`, `next_item/` and `semantic/`, and
then the entry points `job`, `runs`, `prediction`, `recommendation` and `on_ray`.
"""

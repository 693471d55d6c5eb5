"""Whether the case has asked for a model's own code to be run. A worker serves one job, which sets it."""

remote_code = False

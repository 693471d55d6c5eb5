"""One module for each job of `harness.wire.jobs`. Its `run` takes the context and the job."""

"""Trains the JAX example with no command line: python examples/from_python.py STORE RUN

It runs under horovodrun too, and resumes when it is run again.
"""

import sys

from jax_forecaster import Forecaster

import hvdac

with hvdac.joined() as cluster, hvdac.Store(sys.argv[1]) as store:
    context = hvdac.Context(cluster=cluster, train=[store], batch_size=64)
    task = Forecaster(Forecaster.Config(width=32), context)
    schedule = hvdac.Schedule(steps=100, log_every=20)
    definition = {"width": 32, "store": store.header["digest"]}  # a resume may not change these
    trainer = hvdac.Trainer(task, sys.argv[2], schedule, cluster=cluster, definition=definition)
    outcome = trainer.run()
    if cluster.rank == 0:
        print(f"{'Finished' if outcome.finished else 'Stopped'} at step {outcome.step}.")

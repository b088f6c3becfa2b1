"""A NumPy task: linear prediction of the next sample. The environment can make it misbehave.

FAULT is a list of KIND:RANK:STEP, and strikes only once if FAULT_ONCE names a file to remember it
in. With HOLD=STEP, that step waits until a signal has come or the test has made the file `release`.
"""

import os
import resource
import signal
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from hvdac import Mean, UserError
from hvdac.util import signals


class Toy:
    @dataclass(frozen=True)
    class Config:
        rate: float = 0.5
        ballast: int = 1  # values that only make the checkpoint large

    score = "error"
    steps_per_epoch = 5

    def __init__(self, config, context):
        self.config, self.context = config, context
        # Different on each rank, so that only the broadcast can make them agree.
        self.weights = np.random.default_rng(context.cluster.rank).normal(size=8)
        self.momentum = np.zeros(8)
        self.ballast = np.zeros(config.ballast, np.float32)
        self.step = 0

    def example(self, store, position):
        start = np.random.default_rng([self.context.seed, position]).integers(1000)
        return store.audio(position % len(store), start, start + 9).astype(float)

    def batch(self, step):
        store = self.context.train[0]
        return np.stack([self.example(store, at) for at in self.context.positions(step)])

    def train_batch(self, step, batch):
        self.step = step + 1
        if os.environ.get("HOLD") == str(self.step):
            os.write(2, b"The toy is held.\n")
            while not (signals.received() or Path("release").exists()):
                time.sleep(0.01)
        self.misbehave()
        errors = batch[:, :8] @ self.weights - batch[:, 8]
        gradient = errors @ batch[:, :8] / self.context.batch_size
        if self.strikes("poison"):
            gradient[0] = np.nan
        self.context.cluster.allreduce("gradient", gradient)()
        skipped = not np.isfinite(gradient).all()
        if not skipped:
            self.momentum = 0.5 * self.momentum + gradient
            self.weights -= self.config.rate * self.momentum
        return {"loss": Mean(errors @ errors, len(batch)), "skipped": Mean(skipped)}

    def evaluate(self):
        cluster, store = self.context.cluster, self.context.valid
        if self.strikes("slow-validation"):
            time.sleep(6)
        rows = [self.example(store, at) for at in range(cluster.rank, 2, cluster.size) if store]
        errors = [(row[:8] @ self.weights - row[8]) ** 2 for row in rows]
        return {"error": Mean(sum(errors), len(errors))}

    def state(self):
        return {"weights": self.weights, "momentum": self.momentum, "ballast": self.ballast}

    def restore(self, state):
        self.weights, self.momentum = state["weights"].copy(), state["momentum"].copy()

    def describe(self, step):
        return [f"examples of update {step + 1}"]

    def strikes(self, kind):
        faults = dict(one.rsplit(":", 1) for one in os.environ.get("FAULT", "").split())
        if not (steps := faults.get(f"{kind}:{self.context.cluster.rank}")):
            return False
        first, _, last = steps.partition("-")
        if not int(first) <= self.step <= int(last or first):
            return False
        if once := os.environ.get("FAULT_ONCE"):
            if Path(once).exists():
                return False
            Path(once).touch()
        return True

    def misbehave(self):
        if self.strikes("raise"):
            raise ZeroDivisionError("the toy broke")
        if self.strikes("mistake"):
            raise UserError("The toy is misused.")
        if self.strikes("hang"):
            time.sleep(1000)
        if self.strikes("slow"):
            time.sleep(0.1)
        if self.strikes("die-saving"):  # the kernel kills it as its next checkpoint passes 1 MB
            signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
        if self.strikes("drift"):
            self.weights[0] += 1e-9
        for name in ("SIGKILL", "SIGSTOP", "SIGUSR1", "SIGTERM", "SIGINT"):
            if self.strikes(name):
                os.kill(os.getpid(), getattr(signal, name))

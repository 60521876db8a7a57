"""Dispatching jobs to the machines of a workshop."""

from typing import Any

import numpy as np
from gymnasium import spaces

from sounder._compiled_env import CompiledEnv
from sounder._config import schema
from sounder._specs.pick import Pick
from sounder.errors import ConfigError

_LONGEST, _UNIT = 99, 100
_NEVER = 2**62


class JobShop(CompiledEnv):
    """Finish all jobs as early as possible. Each visits every machine once, in its own order.

    `jobs` is a number, or the fewest and the most. As in Taillard's instances, each job's route is a random
    permutation, and an operation lasts from 1 to 99. No machine idles while a job waits for it. After an episode's
    first step, the shop runs by itself until two or more jobs wait for one free machine.

    - Observation: `jobs` has a row for each unfinished job, in the order of their numbers. `shop` has the largest
      load over the time left, and the time left over `bound`. A machine's load is all the work that it still has to
      do, and the time left is the least that any one job or machine still needs.

      0. 1 if the job waits for the machine that is to be loaded now.
      1. The duration of its next operation, in hundreds.
      2. Its remaining work, in hundreds for each machine.
      3. Its remaining operations, over `machines`.
      4. The wait until it could start, in hundreds.
      5. That wait and its remaining work, over the time left.
      6. Its machine's load, over the time left.
      7. The duration of its operation after that, in hundreds. This and the next two are 0 if there is none.
      8. That machine's load, over the time left.
      9. The work `w` that is at that machine already, as `w / (w + 100)`.

    - Action: the row of the job to start. The mask allows those that wait for the machine.
    - Reward: minus the delay of the earliest possible end, over `bound`, which is that end before anything has
      started. So the return is `1 - makespan / bound`. The last info has `makespan` and `bound`.
    """

    observation_space = spaces.Dict(
        jobs=spaces.Sequence(spaces.Box(0, 1, (10,)), stack=True), shop=spaces.Box(0, 1, (2,))
    )
    action_space = Pick("jobs")
    logged = ("makespan", "bound")

    count: int
    unfinished: int
    now: int
    machine: int
    """The machine that is to be loaded now."""
    makespan: int
    """The earliest end that is still possible."""
    bound: int

    def __init__(self, jobs: Any = (6, 15), machines: int = 10, **settings: Any) -> None:
        super().__init__(**settings)
        self.fewest, self.max_items = _read_jobs(jobs)
        self.machines = schema.read("machines", schema.integer(), machines)
        self.routes, self.durations, self.starts = (
            np.zeros((self.max_items, self.machines), np.int64) for _ in range(3)
        )
        """Each is `[job, operation]`, of which the first `count` rows are in use."""
        self.listed, self.stage, self.ready, self.work = (
            np.zeros(self.max_items, np.int64) for _ in range(4)
        )
        """The unfinished jobs; and each job's next operation, the end of its last, and its work not yet started."""
        self.free, self.load, self.queued = (np.zeros(self.machines, np.int64) for _ in range(3))
        """When each machine is free; its work not yet started; and the part of that which is some job's next."""

    def start(self, rng: np.random.Generator) -> None:
        self.count = self.unfinished = int(rng.integers(self.fewest, len(self.listed) + 1))
        for machine in range(self.machines):
            self.free[machine] = self.load[machine] = self.queued[machine] = 0
        for job in range(self.count):
            self.listed[job], self.stage[job], self.ready[job], self.work[job] = job, 0, 0, 0
            for stage in range(self.machines):  # This is the inside-out shuffle.
                other = rng.integers(stage + 1)
                self.routes[job, stage] = self.routes[job, other]
                self.routes[job, other] = stage
            for stage in range(self.machines):
                duration = self.durations[job, stage] = rng.integers(1, _LONGEST + 1)
                self.work[job] += duration
                self.load[self.routes[job, stage]] += duration
            self.queued[self.routes[job, 0]] += self.durations[job, 0]
        self.move_on()
        self.bound = self.makespan = self.earliest_end()

    def advance(self, action: int, rng: np.random.Generator) -> tuple[float, bool]:
        if not (0 <= action < self.unfinished and self.is_waiting(self.listed[action])):
            raise ValueError("That job is not waiting for the free machine. Keep to the action mask.")
        row = action
        while row >= 0:
            self.dispatch(row)
            self.move_on()
            row = self.only_choice()
        before, self.makespan = self.makespan, self.earliest_end()
        return (before - self.makespan) / self.bound, self.unfinished == 0

    def dispatch(self, row: int) -> None:
        """Start the next operation of the job in that row."""
        job = self.listed[row]
        stage = self.stage[job]
        duration = self.durations[job, stage]
        self.starts[job, stage] = self.now
        self.ready[job] = self.free[self.machine] = self.now + duration
        self.stage[job] += 1
        self.work[job] -= duration
        self.load[self.machine] -= duration
        self.queued[self.machine] -= duration
        if stage + 1 < self.machines:
            self.queued[self.routes[job, stage + 1]] += self.durations[job, stage + 1]
        else:
            self.unfinished -= 1
            for later in range(row, self.unfinished):
                self.listed[later] = self.listed[later + 1]

    def move_on(self) -> None:
        """Go to the first time at which an operation can start, and to the first machine on which one can."""
        time, machine = _NEVER, 0
        for row in range(self.unfinished):
            job = self.listed[row]
            own_time, own_machine = self.earliest_start(job), self.next_machine(job)
            if own_time < time or (own_time == time and own_machine < machine):
                time, machine = own_time, own_machine
        if self.unfinished:
            self.now, self.machine = time, machine

    def only_choice(self) -> int:
        """Return the row of the waiting job if there is just one, and else -1."""
        waiting, last = 0, -1
        for row in range(self.unfinished):
            if self.is_waiting(self.listed[row]):
                waiting, last = waiting + 1, row
        return last if waiting == 1 else -1

    def next_machine(self, job: int) -> int:
        return self.routes[job, self.stage[job]]

    def earliest_start(self, job: int) -> int:
        return max(self.ready[job], self.free[self.next_machine(job)])

    def is_waiting(self, job: int) -> bool:
        return self.next_machine(job) == self.machine and self.ready[job] <= self.now

    def busy(self, machine: int) -> int:
        """Return the time for which the machine's present operation still runs."""
        return max(0, self.free[machine] - self.now)

    def largest_load(self) -> int:
        largest = 0
        for machine in range(self.machines):
            largest = max(largest, self.busy(machine) + self.load[machine])
        return largest

    def earliest_end(self) -> int:
        end = self.now + self.largest_load()
        for row in range(self.unfinished):
            job = self.listed[row]
            end = max(end, self.earliest_start(job) + self.work[job])
        return end

    def redraw(self, rng: np.random.Generator) -> None:
        """Draw nothing: a planner may know the whole instance, of which the observation is a summary."""

    def observe(self, out: Any) -> None:
        left = self.makespan - self.now
        out["shop"][0], out["shop"][1] = self.largest_load() / left, min(1.0, left / self.bound)
        rows = out["jobs"].rows(self.unfinished)
        for row in range(self.unfinished):
            job = self.listed[row]
            stage, machine = self.stage[job], self.next_machine(job)
            wait = self.earliest_start(job) - self.now
            rows[row, 0] = self.is_waiting(job)
            rows[row, 1] = self.durations[job, stage] / _UNIT
            rows[row, 2] = self.work[job] / (_UNIT * self.machines)
            rows[row, 3] = 1 - stage / self.machines
            rows[row, 4] = wait / _UNIT
            rows[row, 5] = (wait + self.work[job]) / left
            rows[row, 6] = (self.busy(machine) + self.load[machine]) / left
            if stage + 1 < self.machines:
                following = self.routes[job, stage + 1]
                ahead = self.busy(following) + self.queued[following]
                rows[row, 7] = self.durations[job, stage + 1] / _UNIT
                rows[row, 8] = (self.busy(following) + self.load[following]) / left
                rows[row, 9] = ahead / (ahead + _UNIT)

    def legal(self, out: np.ndarray) -> None:
        for row in range(self.unfinished):
            out[row] = self.is_waiting(self.listed[row])


def _read_jobs(jobs: Any) -> tuple[int, int]:
    """Return the fewest and the most."""
    if isinstance(jobs, range) and jobs.step == 1:
        jobs = jobs.start, jobs.stop - 1
    ends = jobs if isinstance(jobs, tuple | list) else (jobs, jobs)
    counts = [schema.read("jobs", schema.integer(), end) for end in ends]
    if len(counts) != 2 or counts[0] > counts[1]:
        raise ConfigError(f"jobs must be a number, or the fewest and the most, not {jobs!r:.80}.")
    return counts[0], counts[1]

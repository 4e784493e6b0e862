"""The steps at which a run logs, saves and evaluates."""

from offline_rl.compute import devices
from offline_rl.options.housekeeping import Housekeeping


def is_due(options: Housekeeping, step: int, interval: int) -> bool:
    """Everything is also due at the end of each phase."""
    return step == options.total_steps or (step > 0 and (step % interval == 0 or step == options.max_steps))


def intervals(options: Housekeeping) -> list[int]:
    every = (options.log_interval, options.eval_interval, options.save_interval, options.keep_interval)
    return [interval for interval in (*every, options.shard_interval) if interval]


def block_end(options: Housekeeping, step: int) -> int:
    """A block stops short at whatever is due next, so intervals need not be multiples of its length."""
    phase_end = options.max_steps if step < options.max_steps else options.total_steps
    return min(step + options.n_jitted_updates, phase_end, *((step // n + 1) * n for n in intervals(options)))


def loop_calls(options: Housekeeping, start: int, end: int) -> list[tuple[int, int]]:
    """The first step and the length of each call of the compiled loop, for one offline block.

    On an accelerator the length is compiled in. So that there are only two, a short block is made of single updates.
    """
    if devices.on_cpu():
        return [(start, end - start)]
    if end - start == min(options.n_jitted_updates, options.max_steps, *intervals(options)):
        return [(start, devices.Static(end - start))]
    return [(step, devices.Static(1)) for step in range(start, end)]

"""The steps at which a run logs, saves and evaluates."""

from offline_rl.options.housekeeping import Housekeeping


def is_due(options: Housekeeping, step: int, interval: int) -> bool:
    """Everything is also due at the end of each phase."""
    return step == options.total_steps or (step > 0 and (step % interval == 0 or step == options.max_steps))


def block_end(options: Housekeeping, step: int) -> int:
    """A block stops short at whatever is due next, so intervals need not be multiples of its length."""
    intervals = (options.log_interval, options.eval_interval, options.save_interval, options.keep_interval)
    phase_end = options.max_steps if step < options.max_steps else options.total_steps
    return min(step + options.n_jitted_updates, phase_end, *((step // n + 1) * n for n in intervals if n))

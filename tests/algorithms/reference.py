"""The six algorithms in float64 NumPy, with gradients by finite differences. Nothing here imports JAX or a script.

Weights are nested dicts, named as in a checkpoint. Random draws come in as `noise`, and `c` holds the options. Whatever
a loss treats as a constant is computed outside the function that gets differentiated.
"""

from functools import partial

import numpy as np

# ---- Trees of arrays -------------------------------------------------------------------------------------------------


def each(function, *trees):
    if isinstance(trees[0], dict):
        return {name: each(function, *(tree[name] for tree in trees)) for name in trees[0]}
    return function(*trees)


def leaves(tree):
    return [leaf for name in sorted(tree) for leaf in leaves(tree[name])] if isinstance(tree, dict) else [tree]


def flat(tree):
    return np.concatenate([np.ravel(leaf) for leaf in leaves(tree)])


def float64(tree):
    return each(lambda x: np.array(x, np.float64), tree)


def finite_differences(function, weights, h=1e-6):
    weights = float64(weights)

    def differentiate(leaf):
        gradient = np.empty_like(leaf)
        for index in np.ndindex(leaf.shape):
            centre = leaf[index]
            leaf[index] = centre + h
            above = function(weights)
            leaf[index] = centre - h
            gradient[index] = (above - function(weights)) / (2 * h)
            leaf[index] = centre
        return gradient

    return each(differentiate, weights)


# ---- Networks --------------------------------------------------------------------------------------------------------

ACTIVATIONS = {
    "relu": lambda x: np.maximum(x, 0),
    "gelu": lambda x: x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))),
    "elu": lambda x: np.where(x > 0, x, np.expm1(np.minimum(x, 0))),
    "silu": lambda x: x / (1 + np.exp(-x)),
    "tanh": np.tanh,
}
IMPALA = {  # channels, residual blocks, outputs
    "impala_small": ((16, 32, 32), 1, 512),
    "impala": ((16, 32, 32), 2, 512),
    "impala_large": ((64, 128, 128), 2, 1024),
    "impala_debug": ((4, 4), 1, 512),
}


def affine(p, x):
    return x @ p["kernel"] + p["bias"]


def layer_norm(p, x):
    x = x - x.mean(-1, keepdims=True)
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * p["scale"] + p["bias"]


def hidden(p, x, depth, activation, norm=False, dropout=None):
    for i in range(depth):
        x = affine(p[f"Dense_{i}"], x)
        if norm == "pre":
            x = layer_norm(p[f"LayerNorm_{i}"], x)
        x = ACTIVATIONS[activation](x)
        if norm is True:
            x = layer_norm(p[f"LayerNorm_{i}"], x)
        if dropout:
            x = dropout(x)
    return x


def mlp(p, x, depth, *form):
    return affine(p[f"Dense_{depth}"], hidden(p, x, depth, *form))


def windows(x):
    return np.lib.stride_tricks.sliding_window_view(x, (3, 3), axis=(1, 2))  # (B, rows, columns, channels, 3, 3)


def convolve(p, x):
    padded = np.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)))
    return np.tensordot(windows(padded), p["kernel"], ((4, 5, 3), (0, 1, 2))) + p["bias"]


def max_pool(x):
    """Halves each side, rounding up. An even side is padded at its far end only."""
    padding = ((0, 0), (x.shape[1] % 2, 1), (x.shape[2] % 2, 1), (0, 0))
    return windows(np.pad(x, padding, constant_values=-np.inf))[:, ::2, ::2].max((4, 5))


def impala(p, images, kind):
    channels, blocks, _ = IMPALA[kind]
    relu, x = ACTIVATIONS["relu"], images / 255
    layers = (p[f"Conv_{i}"] for i in range(len(channels) * (1 + 2 * blocks)))
    for _ in channels:
        x = max_pool(convolve(next(layers), x))
        for _ in range(blocks):
            first, second = next(layers), next(layers)
            x = x + convolve(second, relu(convolve(first, relu(x))))
    return ACTIVATIONS["gelu"](affine(p["Dense_0"], relu(x).reshape(len(x), -1)))


def inputs(c, net, s, *rest):
    """[s, *rest], where the rest may have more leading axes than s."""
    s = impala(net["encoder"], s, c.encoder) if c.encoder else s
    return np.concatenate([np.broadcast_to(s, (*rest[0].shape[:-1], s.shape[-1])), *rest], -1) if rest else s


def critic_form(c):
    return len(c.hidden_dims), getattr(c, "activation", "gelu"), getattr(c, "layer_norm", False)


def actor_form(c):
    depth = len(c.actor_hidden_dims or c.hidden_dims)
    return depth, getattr(c, "activation", "gelu"), getattr(c, "actor_layer_norm", False)


def v_of(c, net, s):
    return mlp(net["head"], inputs(c, net, s), *critic_form(c))[..., 0]


def q_of(c, net, s, a):
    """Every member's value, along the first axis."""
    x = inputs(c, net, s, a)
    members = [each(lambda w, k=k: w[k], net["head"]) for k in range(c.num_qs)]
    return np.stack([mlp(member, x, *critic_form(c))[..., 0] for member in members])


def vector_of(c, net, s, *rest):
    return mlp(net["head"], inputs(c, net, s, *rest), *actor_form(c))


# ---- Distributions ---------------------------------------------------------------------------------------------------


def clip(x):
    return np.clip(x, -1, 1)


def log_normal(x, mu, sigma, where=True):
    return -((x - mu) ** 2 / (2 * sigma**2) + np.log(sigma) + np.log(2 * np.pi) / 2).sum(-1, where=where)


def log_squashed(u, mu, sigma, where=True):
    return log_normal(u, mu, sigma, where) - (2 * (np.log(2) - u - np.logaddexp(0, -2 * u))).sum(-1, where=where)


def cautious(c, qs, usual="min"):
    return getattr(np, usual)(qs, 0) if c.q_pessimism is None else qs.mean(0) - c.q_pessimism * qs.std(0)


def draw(mu, sigma, xi, squash=True):
    u = mu + sigma * xi
    return (np.tanh(u), log_squashed(u, mu, sigma)) if squash else (u, log_normal(u, mu, sigma))


def euler(c, flow, s, z):
    x = z
    for k in range(c.flow_steps):
        x = x + vector_of(c, flow, s, x, np.full((*x.shape[:-1], 1), k / c.flow_steps)) / c.flow_steps
    return clip(x)


# ---- One update ------------------------------------------------------------------------------------------------------


class Step:
    """Records an update. `moments` holds Adam's (first, second, count) for each network."""

    def __init__(self, weights, moments, differentiate=finite_differences):
        self.old, self.new, self.moments, self.differentiate = weights, dict(weights), dict(moments), differentiate
        self.losses, self.gradients, self.metrics = {}, {}, {}

    def train(self, name, loss, lr, label=None, sgd=False, decay=0.0, skip=False):
        label, weights = label or name, self.old[name]
        self.losses[name] = lambda p: loss(p)[0]
        value, metrics = loss(weights)
        gradient = self.gradients[name] = self.differentiate(self.losses[name], weights)
        g = flat(gradient)
        self.metrics |= metrics | {f"{label}_loss": value, f"{label}_grad_norm": np.sqrt(g @ g)}
        self.metrics |= {f"{label}_grad_min": g.min(), f"{label}_grad_max": g.max()}
        if skip:
            return
        change = gradient = each(lambda g, w: g + decay * w, gradient, weights)
        if not sgd:
            first, second, n = self.moments[name]
            first = each(lambda m, g: 0.9 * m + 0.1 * g, first, gradient)
            second = each(lambda v, g: 0.999 * v + 0.001 * g * g, second, gradient)
            n = n + 1
            self.moments[name] = first, second, n
            change = each(lambda m, v: m / (1 - 0.9**n) / (np.sqrt(v / (1 - 0.999**n)) + 1e-8), first, second)
        self.new[name] = each(lambda w, d: w - lr * d, weights, change)

    def follow(self, name, tau):
        target = f"target_{name}"
        self.new[target] = each(lambda old, new: (1 - tau) * old + tau * new, self.old[target], self.new[name])


def spread(name, x):
    return {f"{name}_mean": x.mean(), f"{name}_min": x.min(), f"{name}_max": x.max()}


def size_of(q):
    return max(np.abs(q).mean(), 1e-8)


def td_loss(c, b, y, over_critics, critic):
    q = q_of(c, critic, b.observations, b.actions)
    squares = (q - y) ** 2
    return over_critics((squares * b.weights).mean(1)), spread("q", q) | {"td_error": squares.max(0)}


def flow_loss(c, b, noise, flow):
    x = (1 - noise["t"]) * noise["x0"] + noise["t"] * b.actions
    return np.mean(b.real * (vector_of(c, flow, b.observations, x, noise["t"]) - (b.actions - noise["x0"])) ** 2), {}


def learn_implicit_values(step, c, b, value_lr, critic_lr):
    target_q = cautious(c, q_of(c, step.old["target_critic"], b.observations, b.actions))

    def value_loss(value):
        v = v_of(c, value, b.observations)
        u = target_q - v
        return np.mean(np.abs(c.expectile - (u < 0)) * u**2), spread("v", v)

    y = b.rewards + c.discount * b.masks * v_of(c, step.old["value"], b.next_observations)
    step.train("value", value_loss, value_lr)
    step.train("critic", partial(td_loss, c, b, y, np.sum), critic_lr)
    step.follow("critic", c.tau)
    step.metrics["target_mean"] = y.mean()


# ---- IQL -------------------------------------------------------------------------------------------------------------


def iql_policy(c, actor, s, dropout=None):
    mu = mlp(actor["head"]["mlp"], inputs(c, actor, s), *actor_form(c), dropout)
    sigma = np.ones(mu.shape[-1]) if c.const_std else np.exp(np.clip(actor["head"]["log_std"], -5, 2))
    return np.tanh(mu) if c.tanh_mean else mu, sigma


def iql_update(step, c, b, noise, clock):
    w, s, a = step.old, b.observations, b.actions
    learn_implicit_values(step, c, b, c.value_lr, c.critic_lr)
    dropout = (lambda x: x * noise["keep"](x.shape) / (1 - c.actor_dropout)) if c.actor_dropout else None
    judge = w["target_critic" if c.advantage_critic == "target" else "critic"]
    advantage = cautious(c, q_of(c, judge, s, a)) - v_of(c, w["value"], s)
    weight = np.minimum(np.exp(c.beta * advantage), c.max_weight)

    def policy_q(actor):
        mu, sigma = iql_policy(c, actor, s, dropout)
        return q_of(c, w["critic"], s, clip(mu if c.const_std else mu + sigma * noise["actor"])).min(0)

    size = size_of(policy_q(w["actor"]))

    def actor_loss(actor):
        mu, sigma = iql_policy(c, actor, s, dropout)
        likelihood = log_normal(a, mu, sigma, b.real == 1)
        metrics = {"log_prob": likelihood.mean(), "action_mse": np.mean(b.real * (mu - a) ** 2), "std": sigma.mean()}
        if c.actor_loss == "awr":
            metrics |= {"advantage": advantage.mean(), "capped_share": np.mean(weight >= c.max_weight)}
            return -np.mean(weight * likelihood), metrics
        q = policy_q(actor).mean()
        metrics |= {"q_loss": -q / size, "bc_loss": -c.beta * likelihood.mean(), "actor_q": q, "actor_q_abs": size}
        return metrics["q_loss"] + metrics["bc_loss"], metrics

    cosine = (1 + np.cos(np.pi * clock.updates / c.max_steps)) / 2
    step.train("actor", actor_loss, c.actor_lr * (cosine if c.opt_decay_schedule else 1))


def iql_act(c, w, s, noise, explore):
    mu, sigma = iql_policy(c, w["actor"], s)
    return clip(mu + explore * sigma * noise)


# ---- IFQL and FQL ----------------------------------------------------------------------------------------------------


def ifql_update(step, c, b, noise, clock):
    learn_implicit_values(step, c, b, c.lr, c.lr)
    step.train("flow", partial(flow_loss, c, b, noise), c.lr)


def ifql_act(c, w, s, noise, explore, judge=np.min):
    chosen = []
    for row in range(len(s)):
        state = s[row : row + 1]
        candidates = euler(c, w["flow"], state, noise[: c.num_samples, row])
        chosen.append(candidates[judge(q_of(c, w["critic"], state, candidates), 0).argmax()])
    return np.stack(chosen)


def fql_update(step, c, b, noise, clock):
    w, s, z = step.old, b.observations, noise["actor"]
    next_action = fql_act(c, w, b.next_observations, noise["next"], True)
    next_q = cautious(c, q_of(c, w["target_critic"], b.next_observations, next_action), c.q_agg)
    step.train("critic", partial(td_loss, c, b, b.rewards + c.discount * b.masks * next_q, np.mean), c.lr)
    step.train("flow", partial(flow_loss, c, b, noise), c.lr)
    step.follow("critic", c.tau)
    if c.actor_type == "best_of_n":
        return

    teacher = euler(c, w["flow"], s, z)
    size = size_of(q_of(c, w["critic"], s, clip(vector_of(c, w["actor"], s, z))).mean(0)) if c.normalize_q_loss else 1

    def actor_loss(actor):
        student = vector_of(c, actor, s, z)
        distil, q = np.mean((student - teacher) ** 2), q_of(c, w["critic"], s, clip(student)).mean()
        metrics = {"distill_loss": distil, "q_loss": -q / size, "actor_q": q}
        return c.alpha * distil - q / size, metrics | {"action_mse": np.mean(b.real * (clip(student) - b.actions) ** 2)}

    step.train("actor", actor_loss, c.lr)


def fql_act(c, w, s, noise, explore):
    if c.actor_type == "best_of_n":
        return ifql_act(c, w, s, noise, explore, getattr(np, c.q_agg))
    return clip(vector_of(c, w["actor"], s, noise))


# ---- ReBRAC ----------------------------------------------------------------------------------------------------------


def rebrac_policy(c, actor, s):
    output = mlp(actor["head"]["layers_0"], inputs(c, actor, s), *actor_form(c))
    return np.tanh(output) if c.tanh_squash else output


def rebrac_update(step, c, b, noise, clock):
    w, s, beta_a, beta_c = step.old, b.observations, c.alpha_actor, c.alpha_critic
    if c.online_bc_decay and clock.step >= c.max_steps:
        beta_a, beta_c = beta_a * max(c.bc_floor, 1 - (clock.step - c.max_steps) / c.online_steps), 0

    epsilon = np.clip(c.actor_noise * noise["next"], -c.actor_noise_clip, c.actor_noise_clip)
    next_action = clip(rebrac_policy(c, w["target_actor"], b.next_observations) + epsilon)
    next_q = cautious(c, q_of(c, w["target_critic"], b.next_observations, next_action))
    penalty = beta_c * b.has_next_action * ((next_action - b.next_actions) ** 2).sum(1)
    y = b.rewards + c.discount * b.masks * (next_q - penalty)
    step.train("critic", partial(td_loss, c, b, y, np.sum), c.critic_lr or c.lr)  # a sum in both recipes
    step.metrics["q_lower_mean"] = q_of(c, w["critic"], s, b.actions).min(0).mean()

    critic = step.new["critic"]
    size = size_of(cautious(c, q_of(c, critic, s, rebrac_policy(c, w["actor"], s)))) if c.normalize_q_loss else 1

    def actor_loss(actor):
        action = rebrac_policy(c, actor, s)
        q, squares = cautious(c, q_of(c, critic, s, action)), b.real * (action - b.actions) ** 2
        metrics = {"q_loss": -q.mean() / size, "bc_loss": beta_a * squares.sum(1).mean()}
        metrics |= {"action_sse": squares.sum(1).mean(), "action_mse": squares.mean()}
        return np.mean(beta_a * squares.sum(1) - q / size), metrics

    full = clock.updates % c.actor_freq == 0
    step.train("actor", actor_loss, c.lr, skip=not full)
    if full:
        step.follow("critic", c.tau)
        step.follow("actor", c.tau)


def rebrac_act(c, w, s, noise, explore):
    noise = explore * c.explore_noise * noise
    if c.explore_clip is not None:
        noise = np.clip(noise, -c.explore_clip, c.explore_clip)
    return clip(rebrac_policy(c, w["actor"], s) + noise)


# ---- SAC -------------------------------------------------------------------------------------------------------------


def sac_policy(c, actor, s):
    head = actor["head"]
    trunk = hidden(head["MLP_0"], inputs(c, actor, s), *actor_form(c))
    log_sigma = affine(head["log_std"], trunk) if c.state_dependent_std else head["log_std"]
    return affine(head["mean"], trunk), np.exp(np.clip(log_sigma, c.log_std_min, 2))


def sac_update(step, c, b, noise, clock):
    w, s, alpha = step.old, b.observations, np.exp(step.old["log_alpha"])
    next_action, next_log_pi = draw(*sac_policy(c, w["actor"], b.next_observations), noise["next"], c.tanh_squash)
    next_qs = q_of(c, w["target_critic"], b.next_observations, next_action)
    subset = [k for k in noise["order"] if k < c.num_qs][: c.num_target_qs]
    next_q = cautious(c, next_qs[subset] if c.q_pessimism is None else next_qs, c.q_agg)
    y = b.rewards + c.discount * b.masks * (next_q - c.backup_entropy * alpha * next_log_pi)
    step.train("critic", partial(td_loss, c, b, y, np.mean), c.lr)
    step.follow("critic", c.tau)

    def actor_loss(actor):
        mu, sigma = sac_policy(c, actor, s)
        action, log_pi = draw(mu, sigma, noise["actor"], c.tanh_squash)
        q = getattr(np, c.actor_q_agg)(q_of(c, step.new["critic"], s, action), 0)
        return np.mean(alpha * log_pi - q), {"entropy": -log_pi.mean(), "actor_q": q.mean(), "std": sigma.mean()}

    step.train("actor", actor_loss, c.lr, skip=not clock.ends_step)
    target = (
        -c.target_entropy_multiplier * b.actions.shape[1]
        if c.target_entropy is None
        else c.target_entropy * c.horizon_length
    )
    excess = step.metrics["entropy"] - target
    step.train("log_alpha", lambda x: (np.exp(x) * excess, {}), c.lr, "temperature", skip=not clock.ends_step)
    step.metrics["alpha"] = alpha


def sac_act(c, w, s, noise, explore):
    return clip(draw(*sac_policy(c, w["actor"], s), explore * noise, c.tanh_squash)[0])


# ---- CQL -------------------------------------------------------------------------------------------------------------

DISTANCES = {"l2": np.square, "l1": np.abs, "smooth_l1": lambda u: np.where(np.abs(u) < 1, u * u / 2, np.abs(u) - 0.5)}


def cql_policy(c, actor, s):
    head = actor["head"]
    mu, x = np.split(mlp(head["mlp"], inputs(c, actor, s), *actor_form(c)), 2, -1)
    return mu, np.exp(np.clip(head["log_std_multiplier"] * x + head["log_std_offset"], -20, 2))


def cql_update(step, c, b, noise, clock):
    w, s, a, n, temperature = step.old, b.observations, b.actions, c.cql_n_actions, c.cql_temp
    rows, d = a.shape
    alpha = c.alpha_multiplier * (np.exp(w["log_alpha"]) if c.use_automatic_entropy_tuning else 1)
    here, there = cql_policy(c, w["actor"], s), cql_policy(c, w["actor"], b.next_observations)
    online = clock.step >= c.max_steps and c.cql_min_q_weight_online is not None
    weight = c.cql_min_q_weight_online if online else c.cql_min_q_weight

    next_actions, next_log_pi = draw(*there, noise["backup"][: n if c.cql_max_target_backup else 1])
    next_qs = cautious(c, q_of(c, w["target_critic"], b.next_observations, next_actions))
    winner = next_qs.argmax(0), np.arange(rows)
    bootstrap = next_qs[winner] - c.backup_entropy * alpha * next_log_pi[winner]
    y = b.rewards + c.discount * b.masks * bootstrap

    groups = {
        "uniform": (2 * noise["uniform"][:n] - 1, -d * np.log(2)),
        "current": draw(*here, noise["current"][:n]),
        "next": draw(*there, noise["following"][:n]),
    }

    def penalty(log_multiplier, gap):
        multiplier = min(np.exp(log_multiplier), 1e6)
        return multiplier * weight * (gap - c.cql_target_action_gap) if c.cql_lagrange else weight * gap

    gaps = []  # the first is for the weights as they are

    def critic_loss(critic):
        q = q_of(c, critic, s, a)
        td = (b.weights * DISTANCES[c.td_loss](q - y)).mean(1)
        metrics = spread("q", q) | {"next_q": bootstrap.mean(), "td_error": ((q - y) ** 2).max(0)}
        pairs = {"data": q.mean(1), "td_loss": td, "loss": td}
        if c.use_cql:
            seen, terms = [q[:, None]], [] if c.cql_importance_sample else [q[:, None] / temperature]
            for group, (actions, log_p) in groups.items():
                scores = q_of(c, critic, s, actions)
                seen.append(scores)
                pairs[group] = scores.mean((1, 2))
                if c.calibrate and group != "uniform":
                    metrics[f"{group}_floored"] = np.mean(scores < b.returns)
                    scores = np.maximum(scores, b.returns)
                terms.append(scores / temperature - c.cql_importance_sample * log_p)
            soft_maximum = temperature * np.logaddexp.reduce(np.concatenate(terms, 1), 1)
            gap = np.clip(soft_maximum - q, c.cql_clip_diff_min, c.cql_clip_diff_max).mean(1)
            pairs |= {"gap": gap, "penalty": penalty(w["log_alpha_prime"], gap)}
            pairs |= {"loss": td + pairs["penalty"], "std": np.concatenate(seen, 1).std(1).mean(1)}
        metrics |= {f"q{k + 1}_{name}": pair[k] for name, pair in pairs.items() for k in (0, 1)}
        gaps.append(pairs.get("gap"))
        return pairs["loss"].sum(), metrics

    limit = float(np.float32(1 - 1e-5))
    unsquashed = np.arctanh(np.clip(a, -limit, limit))

    def actor_loss(actor):
        policy = cql_policy(c, actor, s)
        action, log_pi = draw(*policy, noise["actor"])
        likelihood = log_squashed(unsquashed, *policy, b.real == 1)
        gain = likelihood if clock.updates < c.bc_steps else q_of(c, w["critic"], s, action).min(0)
        return np.mean(alpha * log_pi - gain), {"log_prob": log_pi.mean(), "data_log_prob": likelihood.mean()}

    train = partial(step.train, sgd=c.optimizer_type == "sgd")
    train("critic", critic_loss, c.qf_lr, decay=c.weight_decay)
    train("actor", actor_loss, c.policy_lr, decay=c.weight_decay)
    step.follow("critic", c.soft_target_update_rate)
    step.metrics["alpha"] = alpha
    if c.use_automatic_entropy_tuning:
        shortfall = step.metrics["log_prob"] + (-d if c.target_entropy is None else c.target_entropy * c.horizon_length)
        train("log_alpha", lambda x: (-x * shortfall, {}), c.policy_lr, "temperature")
    if c.use_cql and c.cql_lagrange:
        train("log_alpha_prime", lambda x: (-penalty(x, gaps[0]).mean(), {}), c.qf_lr, "lagrange")
        step.metrics["alpha_prime"] = min(np.exp(w["log_alpha_prime"]), 1e6)


def cql_act(c, w, s, noise, explore):
    return draw(*cql_policy(c, w["actor"], s), explore * noise)[0]

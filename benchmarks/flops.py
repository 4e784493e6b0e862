"""The floating-point operations in the matrix products that one update needs, from the shapes of the layers."""

from itertools import pairwise

CQL_ACTIONS = 31  # the data's, and ten from each of three proposals
EULER_STEPS = 10


def layers(*widths: int) -> list[int]:
    """The cost of each dense layer, for one row."""
    return [2 * inputs * outputs for inputs, outputs in pairwise(widths)]


def impala_small(side: int, channels: int) -> list[int]:
    """The cost of each layer, for one image. A stage is a 3 x 3 convolution, pooling, and two more convolutions."""
    costs = []
    for width in (16, 32, 32):
        costs += [18 * side**2 * channels * width, *[18 * (side // 2) ** 2 * width**2] * 2]
        side, channels = side // 2, width
    return costs + layers(side**2 * channels, 512)


def update_flops(
    algorithm: str, hidden: tuple[int, ...], batch: int, observation: tuple[int, ...], action: int, best_of: int = 0
) -> int:
    """Two critics, which share their encoder. A forward pass that two losses could share counts once."""
    encoder = impala_small(*observation[1:]) if len(observation) == 3 else []
    features = 512 if encoder else observation[0]

    def forward(inputs: int, outputs: int, members: int = 1) -> int:
        return sum(encoder) + members * sum(layers(features + inputs, *hidden, outputs))

    def trained(inputs: int, outputs: int, members: int = 1) -> int:
        """Forward, then gradients of the weights and of the activations, but not of the data."""
        data = encoder[0] if encoder else members * 2 * (features + inputs) * hidden[0]
        return 3 * forward(inputs, outputs, members) - data

    critics = trained(action, 1, 2) + forward(action, 1, 2)  # and their targets
    q_gradient = 2 * sum(layers(features + action, *hidden, 1) + layers(action, *hidden, 1))  # with respect to actions
    value = trained(0, 1) + forward(0, 1)  # at s and at s'
    gaussian = trained(0, 2 * action) + forward(0, 2 * action) + q_gradient
    flow = trained(action + 1, action)
    euler = EULER_STEPS * sum(layers(features + action + 1, *hidden, action))
    if best_of:  # Each sample follows the flow, and is scored.
        return batch * (critics + flow + best_of * (euler + forward(action, 1, 2)))
    others = {
        "iql": value + trained(0, action),
        "ifql": value + flow,
        "fql": flow + euler + trained(action, action) + forward(action, action) + q_gradient,
        "rebrac": forward(0, action) + (trained(0, action) + q_gradient) // 2,  # The actor moves every second time.
        "sac": gaussian,
        "cql": gaussian + (CQL_ACTIONS - 1) * trained(action, 1, 2),
    }
    return batch * (critics + others[algorithm])

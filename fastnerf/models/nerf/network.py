"""The parameters of NeRF's MLP."""

import torch
from torch import Tensor, nn

from fastnerf.config import Config
from fastnerf.core.backend import Backend
from fastnerf.core.space import Space
from fastnerf_kernels.nerf.field_torch import DEPTH, OCTAVES, SKIP, VIEW_WIDTH, WIDTH, Field, Octaves

Layers = dict[str, tuple[Tensor, Tensor]]  # weight [in, out] and bias, by name
TRUNK = [str(layer) for layer in range(DEPTH)]


class Network(nn.Module):
    def __init__(
        self, config: Config, space: Space, smooth: bool, density_bias: float, octaves: Octaves = OCTAVES
    ) -> None:
        super().__init__()
        self.smooth, self.radius, self.octaves = smooth, space.radius, octaves
        positions, directions = 3 + 6 * config.pos_freqs, 3 + 6 * config.dir_freqs
        shapes = dict.fromkeys(TRUNK, (WIDTH, WIDTH)) | {"0": (positions, WIDTH)}
        shapes[str(SKIP)] = (positions + WIDTH, WIDTH)
        if config.view_dirs:
            shapes |= {"density": (WIDTH, 1), "feature": (WIDTH, WIDTH)}
            shapes |= {"view": (WIDTH + directions, VIEW_WIDTH), "colour": (VIEW_WIDTH, 3)}
        else:
            shapes["output"] = (WIDTH, 4)
        self.weights, self.biases = nn.ParameterDict(), nn.ParameterDict()
        for name, shape in shapes.items():
            self.weights[name] = nn.init.xavier_uniform_(torch.empty(shape))
            self.biases[name] = torch.zeros(shape[1])
        self.biases["density" if config.view_dirs else "output"].data[-1] = density_bias

    @torch.no_grad()
    def pass_through(self, noise: float) -> None:
        """Make each hidden layer the identity, plus this share of its weights. ReLU passes it unchanged."""
        for name in (*TRUNK[1:], "feature"):
            if name in self.weights:
                self.weights[name][-WIDTH:].mul_(noise).diagonal().add_(1)

    @torch.no_grad()
    def fade(self, gain: float) -> None:
        """Scale the weights on each frequency of the positions by `gain` more than on the one before."""
        bands = gain ** torch.arange((len(self.weights["0"]) - 3) // 6)
        for layer in (0, SKIP):
            self.weights[str(layer)].copy_(self.field().with_bands(bands).weights[layer])

    def layers(self) -> Layers:
        return {name: (weight, self.biases[name]) for name, weight in self.weights.items()}

    def load_layers(self, layers: Layers) -> None:
        kinds = enumerate(("weights", "biases"))
        self.load_state_dict(
            {f"{kind}.{name}": pair[i] for i, kind in kinds for name, pair in layers.items()}
        )

    def field(self) -> Field:
        heads = ["density", "view", "colour", "feature"] if "view" in self.weights else ["output"]
        weights, biases = (tuple(x[name] for name in TRUNK + heads) for x in (self.weights, self.biases))
        return Field(weights, biases, self.smooth, self.radius, self.octaves)


def density_noise(deviation: float, t: Tensor) -> Tensor | None:
    return torch.randn_like(t).mul_(deviation) if deviation else None


def step_memory(samples: int, backend: Backend) -> int:
    """Bytes for a step over this many [R, S] slots: one chunk of activations, and tensors for each slot."""
    return (1_600_000_000 if backend.gpu else 300_000_000) + 120 * samples

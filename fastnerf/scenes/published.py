"""The scenes of the NeRF paper: where they belong, and whom to credit."""

from typing import NamedTuple


class Collection(NamedTuple):
    layout: str
    folder: str  # under data/
    scenes: dict[str, str]  # each one's credit and licence


PAPER = 'Mildenhall et al., "NeRF: Representing Scenes as Neural Radiance Fields for View Synthesis", 2020'
MODELS = {
    "chair": "1DInc, CC0",
    "drums": "bryanajones, CC BY",
    "ficus": "Herberhold, CC0",
    "hotdog": "erickfree, CC0",
    "lego": "Heinzelnisse, CC BY-NC (non-commercial use only)",
    "materials": "elbrujodelatribu, CC0",
    "mic": "up3d.de, CC0",
    "ship": "gregzaal, CC BY-SA",
}
COLLECTIONS = (
    Collection(
        "blender",
        "nerf_synthetic",
        {name: f"Rendered for {PAPER}. Model by {by}." for name, by in MODELS.items()},
    ),
    Collection(
        "llff",
        "nerf_llff_data",
        dict.fromkeys(
            ("fern", "flower", "fortress", "horns", "leaves", "orchids", "room", "trex"),
            f"Photographs from {PAPER}. "
            "No licence is known for them: ask the authors before use beyond research.",
        ),
    ),
)

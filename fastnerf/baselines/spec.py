"""nerfbaselines imports this at every start, through an entry point, so it must not import PyTorch."""

from nerfbaselines import register

for method, name in (("nerf", "Nerf"), ("diver", "Diver")):
    register(
        {
            "id": f"fastnerf-{method}",
            "method_class": f"fastnerf.baselines.methods:{name}",
            "backends_order": ["python"],
            "metadata": {"name": f"fastnerf ({method})", "licenses": [{"name": "MIT"}]},
        }
    )

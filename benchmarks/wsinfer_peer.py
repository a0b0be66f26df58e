"""Times WSInfer on one slide: a ResNet-34 with random weights, on 350 px patches at 0.25 µm/px.

Runs in an environment of its own, with `pip install wsinfer==0.6.1 "torch<2.10" openslide-bin openslide-python`:
WSInfer loads TorchScript, which the newest PyTorch no longer writes.
Arguments: the slide, an empty directory, the device and the number of cores.
"""

import json
import os
import sys
import time
from pathlib import Path

PATCH_PX, PATCH_MPP = 350, 0.25


def main(slide: Path, directory: Path, device: str, cpu_count: int) -> None:
    os.environ["WSINFER_FORCE_CPU"] = str(int(device == "cpu"))
    import torch
    import torchvision
    import zarr.storage

    # WSInfer patches this Zarr 2 class on import. Reading through OpenSlide never uses it.
    if not hasattr(zarr.storage, "KVStore"):
        zarr.storage.KVStore = type("KVStore", (), {})
    from wsinfer.modellib.models import LocalModelTorchScript
    from wsinfer.modellib.run_inference import run_inference
    from wsinfer.patchlib import segment_and_patch_directory_of_slides
    from wsinfer.wsi import set_backend
    from wsinfer_zoo.client import ModelConfiguration, TransformConfigurationItem

    set_backend("openslide")
    slides, results, weights = directory / "slides", directory / "results", directory / "resnet34.pt"
    slides.mkdir()
    (slides / slide.name).symlink_to(slide.resolve())
    network = torchvision.models.resnet34(num_classes=2).eval()
    torch.jit.script(network).save(weights)
    with torch.no_grad():  # Warm, as gpudcis is: the device's start-up is not timed.
        network.to(device)(torch.zeros(2, 3, 224, 224, device=device))
    steps = {"Resize": {"size": 224}, "ToTensor": None, "Normalize": {"mean": [0.7] * 3, "std": [0.15] * 3}}
    transform = [TransformConfigurationItem(name, arguments) for name, arguments in steps.items()]
    configuration = ModelConfiguration("resnet34", 2, ["other", "tumour"], PATCH_PX, PATCH_MPP, transform)
    model = LocalModelTorchScript(config=configuration, model_path=str(weights))

    start = time.perf_counter()
    segment_and_patch_directory_of_slides(slides, results, PATCH_PX, PATCH_MPP)
    patched = time.perf_counter()
    failures = run_inference(slides, results, model, num_workers=cpu_count)
    end = time.perf_counter()
    if any(failures):
        sys.exit(f"WSInfer failed on {slide}")
    [table] = (results / "model-outputs-csv").iterdir()
    patches = len(table.read_text().splitlines()) - 1
    figures = {
        "seconds": end - start,
        "stages": {"patching": patched - start, "inference": end - patched},
        "tissue_mm2": patches * (PATCH_PX * PATCH_MPP / 1000) ** 2,
    }
    (directory / "figures.json").write_text(json.dumps(figures))


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3], int(sys.argv[4]))
